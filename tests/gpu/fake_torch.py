"""Making a CPU build of torch treat tensors in a simulated card's memory as CUDA tensors.

Copies and fills are queued on torch's current stream. Arithmetic is not, so tests avoid it.
"""

import contextlib
import functools
import itertools
import types

import numpy as np
import torch

from mmstore.system.mmap import Loan
from tests.gpu.card import OutOfMemory

_Base = torch._C.TensorBase


def install(card, patch):
    empty, empty_strided, as_tensor = torch.empty, torch.empty_strided, torch.as_tensor

    def index_of(tensor):
        if _Base.is_cpu.__get__(tensor) and tensor.layout == torch.strided:
            with contextlib.suppress(RuntimeError, ValueError):  # it has no storage
                return card.device_at(_Base.untyped_storage(tensor).data_ptr())
        return None

    def gpu(device):
        if device is None or (device := torch.device(device)).type != "cuda":
            return None
        return card.device if device.index is None else device.index

    def over(start, nbytes, owner):
        return torch.from_numpy(np.asarray(Loan(start, nbytes, owner, writable=True)))

    def unowned(tensor):
        """Return the same elements. Queued work does not keep them from going back to the pool."""
        if index_of(tensor) is None:
            return tensor.detach()
        storage = tensor.untyped_storage()
        flat = over(storage.data_ptr(), storage.nbytes(), None).view(tensor.dtype)
        return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def new_like(model, index):
        nbytes = max(model.untyped_storage().nbytes(), 16)
        try:
            block = card.allocate(nbytes, "torch", index)
        except OutOfMemory:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate") from None
        flat = over(block.ptr, nbytes, block).view(model.dtype)
        return flat.as_strided(model.shape, model.stride()).detach()

    def allocating(make):
        def call(*sizes, device=None, pin_memory=False, **options):
            if pin_memory:
                return torch.from_numpy(card.pin(*sizes))
            if (index := gpu(device)) is None:
                return make(*sizes, device=device, **options)
            return new_like(make(*sizes, device="meta", **options), index)

        return call

    def sharing(value, *more, **options):
        if not hasattr(value, "__cuda_array_interface__") or isinstance(value, torch.Tensor):
            return as_tensor(value, *more, **options)
        fields = value.__cuda_array_interface__
        start, shape = fields["data"][0], fields["shape"]
        assert {*map(type, (start, *shape))} == {int}  # torch takes no NumPy integer here
        host = np.asarray(types.SimpleNamespace(__array_interface__=fields, owner=value))
        first, stop = np.lib.array_utils.byte_bounds(host)
        assert card.device_at(first, stop - first) == gpu(options["device"])
        return torch.from_numpy(host)

    @functools.cache
    def pool_of(index):
        return itertools.cycle([card.new_queue(index) for _ in range(32)])

    class Stream:
        def __init__(self, *, queue=None):
            self.queue = queue or next(pool_of(card.device))
            self.cuda_stream = self.queue.ptr

        def record_event(self):
            return card.record_event(self.queue)

        def wait_event(self, event):
            card.wait_event(self.queue, event)

        def synchronize(self):
            card.synchronize(self.queue)

    def external_stream(stream_ptr, device):
        with card.selected(device):
            return Stream(queue=card.queue(stream_ptr) if stream_ptr else None)

    def default_stream(device):
        with card.selected(device):
            return Stream(queue=card.queue(0))

    def current_stream(device=None):
        device = card.device if device is None else device
        return card.current("torch").get(device) or default_stream(device)

    @contextlib.contextmanager
    def on_stream(stream):
        streams, index = card.current("torch"), stream.queue.device
        before, streams[index] = streams.get(index), stream
        try:
            yield
        finally:
            streams[index] = before

    def copy_(target, source, non_blocking=False):
        there, here = index_of(target), index_of(source)
        if there is None and here is None:
            return _Base.copy_(target, source, non_blocking)
        if (target.data_ptr(), target.stride()) == (source.data_ptr(), source.stride()):
            return target
        card.count("upload" if here is None else "download" if there is None else "copy")
        stream = current_stream(here if there is None else there)
        old, new = unowned(source), unowned(target)
        card.submit(stream.queue, lambda: _Base.copy_(new, old))
        if not non_blocking and None in (here, there):
            stream.synchronize()
        return target

    def fill_(tensor, value):
        if (index := index_of(tensor)) is None:
            return _Base.fill_(tensor, value)
        plain = unowned(tensor)
        card.submit(current_stream(index).queue, lambda: _Base.fill_(plain, value))
        return tensor

    def to(tensor, *arguments, **options):
        device, dtype, *_ = torch._C._nn._parse_to(*arguments, **options)
        here = index_of(tensor)
        there = here if device is None else gpu(device)
        if here is None and there is None:
            return _Base.to(tensor, *arguments, **options)
        if here == there and dtype in (None, tensor.dtype):
            return tensor
        model = torch.empty_like(tensor.detach(), dtype=dtype, device="meta")
        if there is None:
            return copy_(empty_strided(model.shape, model.stride(), dtype=model.dtype), tensor)
        return copy_(new_like(model, there), tensor)

    def device(tensor):
        index = index_of(tensor)
        return _Base.device.__get__(tensor) if index is None else torch.device("cuda", index)

    members = {
        "device": property(device),
        "is_cuda": property(lambda tensor: index_of(tensor) is not None),
        "is_cpu": property(lambda tensor: device(tensor).type == "cpu"),
        "copy_": copy_,
        "fill_": fill_,
        "zero_": lambda tensor: fill_(tensor, 0),
        "to": to,
        "cpu": lambda tensor: to(tensor, "cpu"),
    }
    for name, member in members.items():
        patch.setattr(torch.Tensor, name, member)
    patch.setattr(torch, "empty", allocating(empty))
    patch.setattr(torch, "empty_strided", allocating(empty_strided))
    patch.setattr(torch, "as_tensor", sharing)
    calls = {
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "is_current_stream_capturing": lambda: False,
        "device_count": lambda: 2,
        "current_device": lambda: card.device,
        "empty_cache": lambda: card.spare.update(torch=0),
        "device": card.selected,
        "mem_get_info": lambda: (card.capacity - card.used[card.device], card.capacity),
        "current_stream": current_stream,
        "default_stream": default_stream,
        "ExternalStream": external_stream,
        "stream": on_stream,
        "Stream": Stream,
        "synchronize": card.synchronize_all,
        "_sleep": lambda cycles: None,
    }
    for name, call in calls.items():
        patch.setattr(torch.cuda, name, call)
