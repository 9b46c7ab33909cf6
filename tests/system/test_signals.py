import signal

import pytest

from mlip.core.errors import Stopped
from mlip.system.signals import handled


def test_a_stop_that_a_library_turns_into_another_error_is_still_a_stop():
    def library():
        try:
            signal.raise_signal(signal.SIGINT)
        except Stopped:
            raise ValueError("could not determine the shape") from None

    with handled(is_command=True) as stop, pytest.raises(Stopped), stop.at_once():
        library()


def test_an_error_without_a_signal_stays_what_it_is():
    with handled(is_command=True) as stop, pytest.raises(KeyError), stop.at_once():
        raise KeyError("key")
