"""Uses all that rankscope patches in unusual ways, and prints what it finds."""

import copy
import dataclasses
import inspect
import logging
import os
import pickle
import queue
import signal
import sys
import threading
import time
import traceback
import warnings
from threading import active_count

import torch
import torch.distributed as dist
from torch.autograd import Variable
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
model = DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(5):
    model(torch.ones(4)).sum().backward(), optimizer.step()


def show_failure(call, *arguments):
    try:
        call(*arguments)
    except BaseException as error:
        frames = [frame.name for frame in traceback.extract_tb(error.__traceback__)]
        print(type(error).__name__, str(error)[:60], frames)


BUILTINS = [
    *(os._exit, os.execv, os.execve, os.putenv, os.fsync, os.fdatasync, os.waitpid),
    *(sys.exit, signal.set_wakeup_fd),
]
FUNCTIONS = [
    *(threading.enumerate, threading.active_count, threading.excepthook),
    *(traceback.print_exception, traceback.format_exception, traceback.format_exc),
    *(logging.Logger.makeRecord, logging.Handler.format, logging.getLogRecordFactory()),
    *(dist.init_process_group, torch.optim.Optimizer.__init__, torch.multiprocessing.spawn),
    *(torch.amp.GradScaler.scale, torch.amp.GradScaler._maybe_opt_step, torch.save),
    *(DataLoader.__iter__, DistributedDataParallel.__init__, queue.Queue.get),
    *(torch.cuda.set_device, torch.cuda.CUDAGraph.replay, torch.cuda.CUDAGraph.capture_end),
]
for each in BUILTINS + FUNCTIONS:
    kind = [check(each) for check in (inspect.isbuiltin, inspect.isfunction, inspect.isclass)]
    is_kept = pickle.loads(pickle.dumps(each)) is each and copy.deepcopy(each) is each
    print(each.__name__, kind, is_kept, each.__doc__ and each.__doc__[:20])
print(os.execve in os.supports_fd, inspect.signature(threading.enumerate))


class Holder:
    leave, sync = sys.exit, os.fsync


show_failure(Holder().leave, 3)
show_failure(Holder().sync, 999)
show_failure(os.putenv, "A=B", "")
show_failure(os.waitpid, -1, "now")


class Record(logging.getLogRecordFactory()):
    pass


logging.setLogRecordFactory(Record)
print(type(logging.makeLogRecord({})).__name__, threading.excepthook == threading.__excepthook__)


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    index: int


class Failing(torch.utils.data.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        raise Frozen(index)


class FailingModel(DistributedDataParallel):
    def forward(self):
        raise Frozen(1)


def raise_frozen(gradient):
    raise Frozen(2)


show_failure(list, DataLoader(Failing()))
show_failure(FailingModel(torch.nn.Linear(1, 1)))
(weight := torch.ones(1, requires_grad=True)).register_hook(raise_frozen)
show_failure(weight.sum().backward)
show_failure(torch.amp.GradScaler("cpu").scale, 1.5)


class Group(dist.ProcessGroup):
    def getBackendName(self):
        return "mine"


group, tensors = Group(0, 2), [torch.ones(1)]
show_failure(group.send, tensors, 1, 0)
show_failure(group.recv, tensors, 1, 0)
show_failure(group.allreduce, tensors)
print(isinstance(Variable._execution_engine, torch._C._ImperativeEngine))

with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    torch.ones(1, requires_grad=True).square().backward(create_graph=True)
print([os.path.basename(each.filename) for each in caught])

linear, scaler, graphs = torch.nn.Linear(4, 1), torch.amp.GradScaler("cpu"), []
plain = torch.optim.SGD(linear.parameters(), lr=0.1)


@torch.compile(backend=lambda graph, inputs: graphs.append(graph) or graph.forward)
def scaled_step(inputs):
    scaler.scale(linear(inputs).sum()).backward()
    scaler.step(plain), scaler.update()


with warnings.catch_warnings(record=True) as caught:
    torch._logging.set_logs(all=logging.ERROR)
    for _ in range(4):
        scaled_step(torch.ones(4))
print([len(each.graph.nodes) for each in graphs], [str(each.message) for each in caught])

threading.Thread(target=time.sleep, args=(0.1,)).start()
for thread in threading.enumerate():
    if thread is not threading.current_thread():
        thread.join()
while active_count() > 1:
    time.sleep(0.01)
dist.destroy_process_group()
print("all joined")
