"""`Runtime`: what networks share, and their threads."""

from __future__ import annotations

from collections.abc import Callable

from holdall.base.errors import InputError, StateError
from holdall.lite.network import Network
from holdall.runtime import Options


class Runtime:
    """Functions on networks. Those that change how one is built come before it is loaded."""

    @staticmethod
    def shared_weight_with_network(dst: Network, src: Network) -> None:
        """Loads `dst` with the weights of `src`. It keeps its own config, tensors and arena, and may outlive `src`."""
        _checked(dst)._require_unloaded("shared_weight_with_network")
        source = _checked(src)._loaded
        dst._state = dst._open(source.model, source)

    @staticmethod
    def share_runtime_memory_with(dst: Network, src: Network) -> None:
        """Gives `dst` the arena of `src`, so that only one runs at a time. `src` need not be loaded yet."""
        _checked(dst)._require_unloaded("share_runtime_memory_with")
        dst._arena = _checked(src)._arena

    @staticmethod
    def set_cpu_threads_number(network: Network, count: int) -> None:
        """Sets how many threads compute. It changes no bit of an output."""
        _checked(network)._require_unloaded("set_cpu_threads_number")
        network._threads = Options(threads=count).thread_count()

    @staticmethod
    def get_cpu_threads_number(network: Network) -> int:
        """The number of threads that compute: by default, the cores that the process may use."""
        if _checked(network)._state:
            return network._loaded.session.threads
        return Options(threads=network._threads).thread_count()

    @staticmethod
    def set_cpu_inplace_mode(network: Network) -> None:
        """Makes `forward` compute on the calling thread, and return when done. Errors still come out of `wait`."""
        _checked(network)._require_unloaded("set_cpu_inplace_mode")
        if network._on_written:
            raise StateError("a network with an async callback needs its own thread; use set_finish_callback")
        network._worker.in_place = True

    @staticmethod
    def is_cpu_inplace_mode(network: Network) -> bool:
        """Whether `set_cpu_inplace_mode` was called on the network."""
        return _checked(network)._worker.in_place

    @staticmethod
    def set_runtime_thread_affinity(network: Network, callback: Callable[[int], object]) -> None:
        """Calls `callback` on each of the network's threads, with its number. The last is the one that leads a run."""
        session, worker = _checked(network)._loaded.session, network._worker
        worker.settle()
        worker.start(lambda: session.on_each_thread(lambda index: callback((index - 1) % session.threads)))
        worker.wait()


def _checked(network: Network) -> Network:
    if not isinstance(network, Network):
        raise InputError(f"Runtime works on a lite.Network, but got a {type(network).__name__}")
    return network
