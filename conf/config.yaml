# The defaults are in mlip/config/schema.py, and docs/configuration.md explains them.
# `python train.py --cfg job` prints them.
defaults:
  - mlip_keys
  - _self_
  - model: null
  - optimizer: null
  - parallel: null
  - experiment: null
  # Every rank runs Hydra, so it must write nothing: rank 0 keeps the run folder and the log.
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

hydra:
  output_subdir: null
  run:
    dir: .
  job:
    chdir: false
  help:
    app_name: mlip train
    header: |
      Train an interatomic potential.

      Usage: mlip train [--datadir PATH] [key=value ...]

      PATH is a folder or a file of DFT frames. Without it, the shipped methanol frames are used.
    template: |
      ${hydra.help.header}
      These choose from a group:

      $APP_CONFIG_GROUPS
      --cfg job prints every key with the value that it would have, and --multirun runs a sweep.
      --hydra-help lists Hydra's other flags.
