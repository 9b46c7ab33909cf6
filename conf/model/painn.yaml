name: painn
