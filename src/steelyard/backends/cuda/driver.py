"""The few CUDA driver objects that we use. A `Session` owns them all, and frees them in reverse order."""

import ctypes
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from copy import copy
from functools import lru_cache
from typing import Any, NamedTuple
from uuid import UUID

import numpy as np
from cuda.bindings import driver as cu
from numpy.typing import NDArray

from steelyard.backends.cuda.compiler import binaries, is_hopper
from steelyard.backends.cuda.launch import Instantiation, Launch, Params, Shape
from steelyard.backends.cuda.tensor_map import TensorMap
from steelyard.errors import Refused


def checked(returned: tuple[Any, ...]) -> Any:
    """The result of a driver call, which returns its status first."""
    status = returned[0]
    if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise Refused("the GPU has less free memory than the plan's budget; lower --memory, or free some")
    if status:
        raise RuntimeError(f"the CUDA driver failed: {status.name}")
    return returned[-1]


def visible_devices() -> dict[UUID, Any]:
    """The GPUs that CUDA shows to this process, in its order. A MIG instance has a UUID of its own."""
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # so that an index means what it does in nvidia-smi
    checked(cu.cuInit(0))
    devices = [checked(cu.cuDeviceGet(index)) for index in range(checked(cu.cuDeviceGetCount()))]
    return {UUID(bytes=checked(cu.cuDeviceGetUuid(device)).bytes): device for device in devices}


def device_named(uuid: str) -> Any:
    """The GPU with one of NVML's UUIDs, which begin with `GPU-` or `MIG-`."""
    device = visible_devices().get(UUID(uuid[len("GPU-") :]))
    if device is None:
        raise Refused(f"{uuid} is not among the GPUs that CUDA found when it started in this process")
    return device


def attribute(device: Any, name: str) -> int:
    return checked(cu.cuDeviceGetAttribute(getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), device))


def architecture(device: Any) -> str:
    return f"sm_{attribute(device, 'COMPUTE_CAPABILITY_MAJOR')}{attribute(device, 'COMPUTE_CAPABILITY_MINOR')}"


@contextmanager
def primary_context(uuid: str) -> Iterator[tuple[Any, Any]]:
    """A GPU and its primary context, which other libraries share, and which the last to leave frees."""
    device = device_named(uuid)
    context = checked(cu.cuDevicePrimaryCtxRetain(device))
    try:
        yield device, context
    finally:
        cu.cuDevicePrimaryCtxRelease(device)


@lru_cache(maxsize=1024)  # an op's buckets and a model's layers share most of their maps
def _encoded(description: bytes) -> bytes:
    """The driver's form of a `TensorMap`."""
    wanted = TensorMap.from_buffer_copy(description)
    rank = wanted.rank
    item_type = f"UINT{8 * wanted.item_bytes}"
    swizzle = f"{wanted.swizzle}B" if wanted.swizzle else "NONE"
    encoded = checked(
        cu.cuTensorMapEncodeTiled(
            getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{item_type}"),
            rank,
            wanted.address,
            [cu.cuuint64_t(items) for items in wanted.shape[:rank]],
            [cu.cuuint64_t(nbytes) for nbytes in wanted.strides[: rank - 1]],
            [cu.cuuint32_t(items) for items in wanted.box[:rank]],
            [cu.cuuint32_t(1)] * rank,
            cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(cu.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
            cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )
    return ctypes.string_at(encoded.getPtr(), len(description))


def _with_maps_encoded(params: Params) -> Params:
    """A copy of a kernel's parameters as the device takes them. A map that was left empty stays so."""
    copy = type(params).from_buffer_copy(params)
    for name, kind in params.c_types.items():
        if kind.ctype is TensorMap and (wanted := getattr(params, name)).rank:
            setattr(copy, name, TensorMap.from_buffer_copy(_encoded(bytes(wanted))))
    return copy


def _launch_attributes(launch: Launch, pdl: bool, carveout: int | None) -> Iterator[Any]:
    if carveout is not None:
        division = cu.CUlaunchAttribute()
        division.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
        division.value.sharedMemCarveout = carveout
        yield division
    if pdl:
        early_start = cu.CUlaunchAttribute()
        early_start.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early_start.value.programmaticStreamSerializationAllowed = 1
        yield early_start
    if launch.cluster > 1:
        cluster = cu.CUlaunchAttribute()
        cluster.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        cluster.value.clusterDim.x = launch.cluster
        cluster.value.clusterDim.y = 1
        cluster.value.clusterDim.z = 1
        yield cluster


class _Function(NamedTuple):
    handle: Any
    pdl: bool


class Session:
    """One stream on one GPU, with the memory, modules, events and graphs that were made for it."""

    launches_eagerly = True
    has_short_graphs = False

    def __init__(self, cleanup: ExitStack, uuid: str | None, sleeps: bool = False) -> None:
        """One that `sleeps` gives its core up while it waits for an event, and wakes a little later for it."""
        assert uuid, "a CUDA back end is made by `Device.new_backend`, which names its GPU"
        self.uuid = uuid
        self._cleanup = cleanup
        device, self._context = cleanup.enter_context(primary_context(uuid))
        self.num_sms = attribute(device, "MULTIPROCESSOR_COUNT")
        self._shared_bytes_per_sm = attribute(device, "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR")
        self._reserved_bytes_per_block = attribute(device, "RESERVED_SHARED_MEMORY_PER_BLOCK")
        self._arch = architecture(device)
        self.hopper = is_hopper(self._arch)
        self.enter()
        self.stream = self._new_stream()
        self._functions: dict[Instantiation, _Function] = {}
        self._sleeps = sleeps
        self._unjoined: dict[int, Any] = {}  # the events of `fork`, by their handles

    def _new_stream(self) -> Any:
        return self._own(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING), cu.cuStreamDestroy)

    def beside(self) -> "Session":
        """The same session on a second stream."""
        second = copy(self)
        second.stream = self._new_stream()
        return second

    def _own(self, created: tuple[Any, ...], destroy: Callable[[Any], object], cleanup: ExitStack | None = None) -> Any:
        handle = checked(created)
        (cleanup or self._cleanup).callback(destroy, handle)
        return handle

    def enter(self) -> None:
        """Make the context current in the calling thread."""
        checked(cu.cuCtxSetCurrent(self._context))

    def allocate_zeroed(self, nbytes: int) -> int:
        address = self._own(cu.cuMemAlloc(nbytes), cu.cuMemFree)
        checked(cu.cuMemsetD8Async(address, 0, nbytes, self.stream))
        return int(address)

    def allocation_at(self, address: int) -> int:
        """The size of the allocation that holds an address, by the driver's account."""
        return checked(cu.cuMemGetAddressRange(address))

    def fill(self, address: int, nbytes: int, word: int) -> None:
        checked(cu.cuMemsetD32Async(address, word, nbytes // 4, self.stream))

    @contextmanager
    def pinned(self, nbytes: int) -> Iterator[NDArray[np.uint8]]:
        """Zeroed host memory that the device can copy from and to. The array dangles afterwards."""
        address = checked(cu.cuMemAllocHost(nbytes))
        try:
            ctypes.memset(address, 0, nbytes)
            yield np.ctypeslib.as_array((ctypes.c_uint8 * nbytes).from_address(address))
        finally:
            cu.cuStreamSynchronize(self.stream)
            cu.cuMemFreeHost(address)

    def pin(self, address: int, nbytes: int) -> int | None:
        """Try to pin host memory that this stream copies from. Returns its address for kernels, if the driver could."""
        (status,) = cu.cuMemHostRegister(address, nbytes, cu.CU_MEMHOSTREGISTER_DEVICEMAP)
        if not status:
            self._cleanup.callback(cu.cuMemHostUnregister, address)
        self._cleanup.callback(cu.cuStreamSynchronize, self.stream)
        return None if status else int(checked(cu.cuMemHostGetDevicePointer(address, 0)))

    def upload(self, device: int, host: int, nbytes: int) -> None:
        checked(cu.cuMemcpyHtoDAsync(device, host, nbytes, self.stream))

    def download(self, host: int, device: int, nbytes: int) -> None:
        checked(cu.cuMemcpyDtoHAsync(host, device, nbytes, self.stream))

    def copy(self, to: int, source: int, nbytes: int) -> None:
        checked(cu.cuMemcpyDtoDAsync(to, source, nbytes, self.stream))

    def wait(self) -> None:
        checked(cu.cuStreamSynchronize(self.stream))

    def event(self) -> Any:
        flags = cu.CUevent_flags.CU_EVENT_DISABLE_TIMING
        if self._sleeps:
            flags |= cu.CUevent_flags.CU_EVENT_BLOCKING_SYNC
        return self._own(cu.cuEventCreate(flags), cu.cuEventDestroy)

    def record(self, event: Any) -> None:
        checked(cu.cuEventRecord(event, self.stream))

    def follow(self, event: Any) -> None:
        """Make later work on the stream wait for the event, as it was last recorded."""
        checked(cu.cuStreamWaitEvent(self.stream, event, 0))

    def fork(self, second: "Session", enqueue: Callable[[], None], done: Any) -> None:
        """Have a second stream run `enqueue` after the work so far, and beside all that comes until `join(done)`."""
        self.record(done)
        second.follow(done)
        enqueue()
        second.record(done)
        self._unjoined[int(done)] = done

    def join(self, *events: Any) -> None:
        """Make later work wait for those forks. A graph joins its own as it ends, and the others as it begins."""
        for event in events:
            if self._unjoined.pop(int(event), None) is not None:
                self.follow(event)

    def wait_for(self, event: Any) -> None:
        checked(cu.cuEventSynchronize(event))

    def load(self, kernels: Iterable[Instantiation]) -> None:
        """Compile the kernels, unless they are cached, and load them."""
        missing = (kernel for kernel in kernels if kernel not in self._functions)
        for kernel, binary in binaries(missing, self._arch).items():
            module = self._own(cu.cuModuleLoadData(binary.cubin), cu.cuModuleUnload)
            self._functions[kernel] = _Function(checked(cu.cuModuleGetFunction(module, binary.symbol)), binary.pdl)

    def _carveout(self, launch: Launch, function: Any) -> int | None:
        """The percentage of an SM's shared memory that a launch asks for, if it asks."""
        if not launch.blocks_per_sm:
            return None
        static = checked(cu.cuFuncGetAttribute(cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function))
        needed = launch.blocks_per_sm * (static + launch.shared_bytes + self._reserved_bytes_per_block)
        return min(100, math.ceil(100 * needed / self._shared_bytes_per_sm))

    def bind(self, launch: Launch) -> Callable[[Shape], None]:
        """A function that makes a launch. All but the grid is set up once, since a prefill step makes hundreds."""
        function, pdl = self._functions[launch.kernel]
        config = cu.CUlaunchConfig()
        config.blockDimX = launch.threads
        config.blockDimY = 1
        config.blockDimZ = 1
        config.sharedMemBytes = launch.shared_bytes
        config.hStream = self.stream
        if launch.shared_bytes:
            limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            earlier = checked(cu.cuFuncGetAttribute(limit, function))  # another launch of it may need more
            checked(cu.cuFuncSetAttribute(function, limit, max(earlier, launch.shared_bytes)))
        if attributes := list(_launch_attributes(launch, pdl, self._carveout(launch, function))):
            config.attrs = attributes
            config.numAttrs = len(attributes)
        params = _with_maps_encoded(launch.params)
        addresses = params.addresses()
        arguments = (ctypes.c_void_p * len(addresses))(*addresses)

        # The driver takes a pointer to each argument. They point into `params`, which `call` keeps alive.
        def call(shape: Shape, _params: Params = params) -> None:
            grid = launch.grid(shape)
            if 0 in grid:
                return
            config.gridDimX, config.gridDimY, config.gridDimZ = (*grid, 1, 1)[:3]
            checked(cu.cuLaunchKernelEx(config, function, ctypes.addressof(arguments), 0))

        return call

    def time(self, enqueue: Callable[[], None], least_s: float = 0.02, captured: bool = True) -> float:
        """Seconds for one replay of `enqueue`, among enough of them back to back to hide the launch."""
        with ExitStack() as cleanup:
            replay = self.capture(enqueue, cleanup) if captured else enqueue
            count = 1
            replay()
            self.wait()
            while True:
                start = time.perf_counter()
                for _ in range(count):
                    replay()
                self.wait()
                if (seconds := time.perf_counter() - start) >= least_s:
                    return seconds / count
                count *= 4

    def capture(self, enqueue: Callable[[], None], cleanup: ExitStack | None = None) -> Callable[[], None]:
        """Record what `enqueue` puts on the stream, and return a function that replays it."""
        self.join(*self._unjoined.values())
        checked(cu.cuStreamBeginCapture(self.stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
        try:
            enqueue()
        finally:
            self.join(*self._unjoined.values())
            ended = cu.cuStreamEndCapture(self.stream)
        graph = self._own(ended, cu.cuGraphDestroy, cleanup)
        executable = self._own(cu.cuGraphInstantiate(graph, 0), cu.cuGraphExecDestroy, cleanup)
        checked(cu.cuGraphUpload(executable, self.stream))
        return lambda: checked(cu.cuGraphLaunch(executable, self.stream))
