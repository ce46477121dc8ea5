"""`vbtrain.launch`, as a script without a main guard would call it."""

import os
import signal

import pytest
import torch

import vbtrain
from lab.processes import last_step, summary, wait_until
from tests.support.oracle import TRACE, dataset, network, plain, sgd, train, weights
from vbtrain.processes import in_thread


def test_a_closure_trains_as_plain_pytorch_after_this_process_has():
    model, data = network(), dataset()
    expected = plain(model, sgd(model), data, TRACE)

    def fit(micro):
        model = network()
        with vbtrain.Engine(model, sgd(model), TRACE, micro=micro, rule="constant") as engine:
            train(engine, model, data)
        return engine.workers, weights(model)

    torch.testing.assert_close(vbtrain.launch(fit, workers=2, args=(5,)), (2, expected))


@pytest.mark.slow
def test_the_error_that_is_the_cause_is_raised():
    def fit():
        model = network()
        with vbtrain.Engine(model, sgd(model), TRACE) as engine:
            assert engine.rank == 0, "only on the second"
            train(engine, model, dataset())

    with pytest.raises(vbtrain.TrainingError, match=r"(?s)Worker 1 failed.*only on the second"):
        vbtrain.launch(fit, workers=2)


@pytest.mark.slow
def test_a_signal_is_passed_on_and_saves(tmp_path):
    def fit():
        model = network()
        with vbtrain.Engine(model, sgd(model), 8) as engine:
            return vbtrain.Trainer(engine, "cross-entropy", dataset(), output=tmp_path).fit()

    in_thread(lambda: wait_until(lambda: last_step(tmp_path), "a step") and os.kill(os.getpid(), signal.SIGUSR1))
    assert vbtrain.launch(fit, workers=2) == summary(tmp_path) and summary(tmp_path)["status"] == "stopped"
