"""The official client against the union of `fs` and `probe`. Arguments: a URL, or a command to run."""

# Ruff takes `mcp` for this project's own, because of src/mcp.
# ruff: noqa: I001
import os
import sys

import anyio
import httpx2
import mcp
from mcp.client.streamable_http import streamable_http_client


def server():
    if not sys.argv[1].startswith("http://"):
        return mcp.StdioServerParameters(command=sys.argv[1], args=sys.argv[2:], env=dict(os.environ))
    http = httpx2.AsyncClient(headers={"Authorization": f"Bearer {os.environ['MOORAGE_API_KEY']}"}, timeout=60)
    return streamable_http_client(sys.argv[1], http_client=http, max_sse_event_size=None)


async def check(mode):
    changed = anyio.Event()

    async def hear(message):
        if isinstance(message, mcp.types.ToolListChangedNotification):
            changed.set()

    async with mcp.Client(server(), mode=mode, message_handler=hear, read_timeout_seconds=60) as client:
        assert (client.protocol_version >= "2026") == (mode == "auto"), client.protocol_version

        async def names():
            return {tool.name for tool in (await client.list_tools()).tools}

        async def text(name, **arguments):
            result = await client.call_tool(name, arguments)
            assert not result.is_error, result
            return result.content[0].text

        before = await names()
        assert {"fs__list_directory", "probe__die"} <= before, before
        await text("fs__write_file", path=f"/workspace/{mode}.txt", content="tide at six")
        assert f"[FILE] {mode}.txt" in await text("fs__list_directory", path="/workspace")
        assert (await client.call_tool("fs__read_text_file", {"path": "/workspace/missing"})).is_error
        large = "é\t\u2028\n" * 200_000
        assert await text("probe__echo", text=large) == large

        [picture] = (await client.call_tool("probe__picture")).content
        assert (picture.mime_type, picture.data) == ("image/png", "cGl4ZWxz")
        for name, code, data in [("probe__refuse", -32099, {"until": "tomorrow"}), ("nobody__home", -32602, None)]:
            try:
                await client.call_tool(name)
                raise AssertionError(f"{name} succeeded")
            except mcp.MCPError as error:
                assert (error.error.code, error.error.data) == (code, data), error

        steps, stepped = [], anyio.Event()

        async def step(progress, total, message):
            steps.append((progress, total))
            if len(steps) == 3:
                stepped.set()

        await client.call_tool("probe__steps", progress_callback=step)
        await stepped.wait()
        assert steps == [(1, 3), (2, 3), (3, 3)], steps

        cancelled = await text("probe__cancelled")
        with anyio.CancelScope() as scope:

            async def give_up(*_):
                scope.cancel()

            await client.call_tool("probe__wait", progress_callback=give_up)
        while await text("probe__cancelled") == cancelled:
            await anyio.sleep(0.02)

        if mode == "legacy":
            await text("probe__grow")
            await changed.wait()
        else:
            async with client.listen(tools_list_changed=True) as changes:
                await text("probe__grow")
                await anext(aiter(changes))
        [new] = await names() - before
        assert await text(new) == "new"


async def main():
    with anyio.fail_after(80):
        # With `initialize`, and as the protocol has been since 2026.
        for mode in ["legacy", "auto"]:
            await check(mode)


anyio.run(main)
