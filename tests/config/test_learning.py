import pytest

from mlip.config.learning import LearnConfig, split_learn_words
from mlip.config.overrides import compose
from mlip.core.errors import UserError


def test_options_are_given_whole_or_one_by_one_and_other_words_are_left():
    words = [
        "learn.calculator=a.B",
        "learn.calculator_options={xc:PBE,kpts:[2,2,2],setups:{Cu:_pv}}",
        "model.width=8",
        "+learn.calculator_options.setups.Au=_sv",
        "learn.calculator_options.directory=runs/é (1)",
        "learn.temperature=900",
    ]
    options = {"xc": "PBE", "kpts": [2, 2, 2], "setups": {"Cu": "_pv", "Au": "_sv"}, "directory": "runs/é (1)"}
    assert split_learn_words(words) == (LearnConfig("a.B", options, temperature=(900.0,)), ["model.width=8"])


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("learn.round=2", "did you mean learn.rounds"),
        ("learn.frames=0", "at least 1"),
        ("learn.frames=2,3", "runs no sweep"),
        ("learn.temperature=[900,300]", r"a number, or \[LOW,HIGH\]"),
        ("learn.pressure=[0,1,2]", r"a number, or \[LOW,HIGH\]"),
        ("learn.explore=melt", "some of bulk, liquid"),
        ("learn.time_limit=soon", "HH:MM:SS"),
        ("learn.slurm=true", "needs a calculator"),
        ("learn=3", "keys below it"),
        ("learn.calculator_options=fast", "NAME:VALUE"),
        ("learn.calculator_options={a:", "cannot read"),
        ("learn.calculator_options={a:1}", "needs a calculator"),
    ],
)
def test_mistakes(word, message):
    with pytest.raises(UserError, match=message):
        split_learn_words([word])


def test_training_takes_no_such_key():
    with pytest.raises(UserError, match="unknown key learn"):
        compose(["learn.rounds=2"])
