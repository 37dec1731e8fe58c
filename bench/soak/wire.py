"""The network between the gateways and the provider, which can hold replies back and reset connections."""

import asyncio
import contextlib
import socket
import struct

_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


class Wire:
    def __init__(self, provider_port: int) -> None:
        self._provider_port = provider_port
        self._flowing = asyncio.Event()
        self._flowing.set()
        self._gateway_ends: set[asyncio.StreamWriter] = set()

    def stall(self) -> None:
        """Requests still arrive and are counted, as at a provider that is overloaded."""
        self._flowing.clear()

    def resume(self) -> None:
        self._flowing.set()

    def reset(self) -> None:
        for end in self._gateway_ends:
            with contextlib.suppress(OSError):
                end.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
            end.transport.abort()

    async def connect(self, from_gateway: asyncio.StreamReader, to_gateway: asyncio.StreamWriter) -> None:
        self._gateway_ends.add(to_gateway)
        try:
            from_provider, to_provider = await asyncio.open_connection("127.0.0.1", self._provider_port)
            await asyncio.gather(
                self._copy(from_gateway, to_provider, can_stall=False),
                self._copy(from_provider, to_gateway, can_stall=True),
            )
        finally:
            self._gateway_ends.discard(to_gateway)

    async def _copy(self, source: asyncio.StreamReader, sink: asyncio.StreamWriter, can_stall: bool) -> None:
        with contextlib.closing(sink), contextlib.suppress(OSError):
            while data := await source.read(65_536):
                if can_stall:
                    await self._flowing.wait()
                if sink.is_closing():
                    return
                sink.write(data)
