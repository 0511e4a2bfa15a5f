"""A bad network that needs no privilege."""

import asyncio
import threading


class Relay:
    """Forwards a loopback port of its own to `target`, after `delay` seconds each way."""

    def __init__(self, target: str, delay: float = 0) -> None:
        self.host, self.port = target.rsplit(":", 1)
        self.delay = delay
        self.loop = asyncio.new_event_loop()
        self.open = asyncio.Event()
        self.open.set()
        server = self.loop.run_until_complete(asyncio.start_server(self._join, "127.0.0.1", 0))
        self.address = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
        threading.Thread(target=self.loop.run_forever, daemon=True).start()

    def cut_off(self, cut: bool = True) -> None:
        self.loop.call_soon_threadsafe(self.open.clear if cut else self.open.set)

    async def _join(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            await self.open.wait()
            far_reader, far_writer = await asyncio.open_connection(self.host, self.port)
        except OSError:
            return writer.close()
        pumps = self._pump(reader, far_writer), self._pump(far_reader, writer)
        await asyncio.gather(*pumps, return_exceptions=True)

    async def _pump(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            while data := await reader.read(1 << 16):
                await asyncio.sleep(self.delay)
                await self.open.wait()
                writer.write(data)
        finally:
            await self.open.wait()
            writer.close()
