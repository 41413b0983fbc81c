"""An older Trainer imports `apex.amp` unguarded once it finds Apex. Its own bug keeps that backend from running."""

import importlib

from apex import amp


def test_the_trainer_imports_with_amp():
    assert importlib.import_module("transformers.trainer").amp is amp
