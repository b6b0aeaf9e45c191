"""The probes on real torch, in one process with no supervisor."""

import json

import pytest

from support import python

SCRIPT = """
import json, logging, torch
from torch.autograd import Variable
from rankscope._probes.cuda_graphs import CudaGraphProbe
from rankscope._probes.errors import ErrorsProbe
from rankscope._model import codec
from rankscope._probes.probe import Moment
from rankscope._probes.timing import calls, tracker
from rankscope._probes.timing.backward import BackwardHooks
from rankscope._probes.timing.steps import StepProbe

found, roots = {}, []
steps = StepProbe(CudaGraphProbe())
steps.hook()
errors = ErrorsProbe(steps, int, print)
BackwardHooks(steps, lambda given, step: roots.append(len(given)), True, int)
tracker.current.thread = threading.get_ident()
weight = torch.ones(3, requires_grad=True)
optimizer = torch.optim.SGD([weight])

def noted(name):
    errors.read(Moment(4.5))
    found[name] = codec.to_plain(part.errors) if (part := errors.read(Moment(5.0))) else []
    errors.forget()

def quietly_exit():
    try:
        sys.exit(0)
    except SystemExit:
        pass

class Done(Exception):
    pass

try:
    open("no checkpoint yet")
except FileNotFoundError:
    noted("before training in a handler")
    optimizer.step(), optimizer.step()
    logging.error("the learning rate is odd")
    noted("after training in a handler")
    try:
        {}["label"]
    except KeyError:
        noted("a new error in that handler")
optimizer.step()
try:
    next(iter(()))
except StopIteration:
    quietly_exit(), noted("data runs out")
try:
    raise Done
except Done:
    quietly_exit()
noted("planned end")
try:
    1 / 0
except Exception:
    quietly_exit()
noted("swallowed")

def call_engine(output, gradient):
    tracker.current.queue.clear()
    Variable._execution_engine.run_backward(
        tensors=(output,), grad_tensors=(gradient,), keep_graph=False, create_graph=False,
        inputs=(), allow_unreachable=True, accumulate_grad=True,
    )
    return [roots.pop(), list(tracker.current.queue)[1::2] == [tracker.BACKWARD, tracker.OTHER]]

found["a loss"] = call_engine(weight.sum(), torch.ones(()))
(freed := weight * 2).data = torch.empty(1)
found["a freed output"] = call_engine(freed, torch.ones(3))
weight.sum().backward()
found["passes seen through torch"] = roots

calls.time_calls(calls.ON_DEVICE)
dist = torch.distributed
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
found["untimed"] = []
for name in ("all_gather_single", "reduce_scatter_single", "all_to_all_single"):
    tracker.current.queue.clear()
    getattr(dist, name)(torch.ones(2), torch.ones(2), async_op=True)
    found["untimed"] += [] if tracker.current.queue else [name]
print(json.dumps(found), flush=True)
os._exit(0)
"""


@pytest.fixture(scope="module")
def found():
    return json.loads(python(SCRIPT).stdout)


pytestmark = pytest.mark.xdist_group("probes")


def test_an_error_is_survived_once_the_job_trains_in_its_handler(found):
    assert [each["type"] for each in found["before training in a handler"]] == ["FileNotFoundError"]
    assert found["after training in a handler"] == []
    [new] = found["a new error in that handler"]
    assert (new["type"], new.get("context")) == ("KeyError", None)


def test_the_end_of_the_data_is_no_error_and_a_planned_end_is_told_from_a_swallowed_error(found):
    assert found["data runs out"] == []
    assert [each.get("expected") for each in found["planned end"] + found["swallowed"]] == [
        True,
        None,
    ]


def test_a_direct_call_of_the_engine_is_timed_and_shows_its_loss_unless_that_was_freed(found):
    assert (found["a loss"], found["a freed output"]) == ([1, True], [0, True])
    assert found["passes seen through torch"] == [1]


def test_the_collectives_that_torch_has_renamed_are_timed_on_a_device(found):
    assert found["untimed"] == []
