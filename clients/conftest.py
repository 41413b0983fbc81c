import pytest
import torch

from apex import amp

torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def fresh_start():
    torch.manual_seed(0)
    yield
    amp.deinitialize()


@pytest.fixture
def calls_of(monkeypatch):
    """Record a module's function from now on: a list of (arguments, keywords, result)."""

    def record(module, name):
        calls, function = [], getattr(module, name)

        def recorded(*args, **kwargs):
            calls.append((args, kwargs, function(*args, **kwargs)))
            return calls[-1][2]

        monkeypatch.setattr(module, name, recorded)
        return calls

    return record


@pytest.fixture(scope="session")
def one_rank(tmp_path_factory):
    rendezvous = tmp_path_factory.mktemp("ranks") / "rendezvous"
    torch.distributed.init_process_group("gloo", init_method=rendezvous.as_uri(), rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()
