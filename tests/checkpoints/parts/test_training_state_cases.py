"""The group ``training-state``, on the state that torch's own optimizers save."""

from functools import partial

import pytest
from part_runs import PartRun

from pytest_ckptguard.checkpoints.faults import training_state
from pytest_ckptguard.checkpoints.parts.part import Kind

torch = pytest.importorskip("torch")


def build(kind="Adam"):
    model = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Linear(5, 7))
    options = {"momentum": 0.9} if kind == "SGD" else {}
    return model, getattr(torch.optim, kind)(model.parameters(), lr=0.1, **options)


def trained(kind="Adam"):
    model, optimizer = build(kind)
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    return model, optimizer


@pytest.fixture
def checkpoint(tmp_path):
    model, optimizer = trained()
    torch.save({"model": model.state_dict(), "opt": optimizer.state_dict(), "epoch": 3}, tmp_path / "last.pt")
    return tmp_path / "last.pt"


def resume(path):
    saved = torch.load(path)
    model, optimizer = build()
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["opt"])
    return optimizer


def resume_strictly(path, lacking=None):
    """Checks the saved state itself, as a loader must whose optimizer does not count the parameters."""

    def check(name, holds):
        if not holds and name != lacking:
            raise ValueError(f"the optimizer fails the check {name}")
        return holds

    saved = torch.load(path)
    model, _ = build()
    model.load_state_dict(saved["model"])
    shapes = [parameter.shape for parameter in model.parameters()]
    groups, states = saved["opt"]["param_groups"], saved["opt"]["state"]
    if check("group-missing", groups):
        check("parameter-missing", len(groups[0]["params"]) >= len(shapes))
        check("parameter-extra", len(groups[0]["params"]) <= len(shapes))
    for number, state in states.items():
        for name in ("exp_avg", "exp_avg_sq") if check("state-unlisted", number < len(shapes)) else ():
            if check("moment-missing", name in state) and state[name].shape != shapes[number]:
                is_anothers = state[name].shape in shapes
                check(
                    "states-swapped"
                    if is_anothers
                    else "moment-shape"
                    if state[name].numel() > 1
                    else "moment-broadcast",
                    False,
                )
    return saved


def loading(run, name):
    """Whether each case of the optimizer ``name`` loads, by the case's fault and target."""
    view = run.workspace.with_layout(run.parts[name].layout)
    return {f"{case.fault}:{case.target}": run.load(case.write)[0] for case in training_state.cases(view, False)}


def test_a_strict_loader_refuses_every_fault(checkpoint):
    loads = loading(PartRun(checkpoint, resume_strictly), "last.pt::opt")
    assert {case.partition(":")[0] for case in loads} == {fault.name for fault in training_state.FAULTS}
    assert not any(loads.values())


@pytest.mark.parametrize("fault", [fault.name for fault in training_state.FAULTS])
def test_a_loader_that_lacks_one_check_is_caught_by_its_fault_alone(checkpoint, fault):
    loads = loading(PartRun(checkpoint, partial(resume_strictly, lacking=fault)), "last.pt::opt")
    assert {case.partition(":")[0] for case, loaded in loads.items() if loaded} == {fault}


def test_torch_alone_only_counts_the_parameters(checkpoint):
    loads = loading(PartRun(checkpoint, lambda path: resume(path) and None), "last.pt::opt")
    assert {case for case, loaded in loads.items() if not loaded} == {
        "parameter-missing:param_groups.0",
        "parameter-extra:param_groups.0",
        "group-missing:param_groups.0",
    }
    assert loads["moment-shape:state.3.exp_avg_sq"]


def test_state_that_is_only_demanded_is_not_used(checkpoint):
    def load(path):
        saved = torch.load(path)
        return saved["model"], saved["opt"] is not None

    run = PartRun(checkpoint, load)
    assert set(run.reasons) == {"last.pt::opt"}
    assert run.parts["last.pt::model"].has_bare_ids


def test_an_optimizer_in_a_file_of_its_own_is_optional_and_a_lone_moment_may_be_missing(tmp_path):
    model, optimizer = trained("SGD")
    (tmp_path / "run").mkdir()
    torch.save(model.state_dict(), tmp_path / "run/model.pt")
    torch.save(optimizer.state_dict(), tmp_path / "run/optimizer.pt")
    run = PartRun(tmp_path / "run", lambda path: [torch.load(file) for file in sorted(path.iterdir())])
    part = run.parts["optimizer.pt"]
    assert (part.kind, part.is_optional) == (Kind.FILE | Kind.OPTIMIZER, True)
    assert [case for case in loading(run, "optimizer.pt") if case.startswith("moment")] == [
        "moment-shape:state.3.momentum_buffer",
        "moment-broadcast:state.3.momentum_buffer",
    ]
