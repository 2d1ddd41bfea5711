"""Start a shop's support desk: build its page, start a model, and serve them on loopback."""

import argparse
import contextlib
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path

import hypercorn.trio
import trio
from agents import make_desk
from app import make_app
from shop import Shop
from steer import Steer

from trio_agents import AgentError
from trio_agents.store import Store

HERE = Path(__file__).parent


def build_page():
    npm = shutil.which("npm") or sys.exit("error: The page is built with npm. Install Node.js.")
    quietly = ["--no-audit", "--no-fund", "--loglevel=error"]
    install = ["install", "--ignore-scripts", "--no-package-lock", "--prefer-offline", *quietly]
    for command in install, ["run", "--silent", "build"]:
        if subprocess.run([npm, *command], cwd=HERE / "page").returncode:
            sys.exit(f"error: `npm {command[0]}` failed in {HERE / 'page'}.")


async def serve(app, port, task_status=trio.TASK_STATUS_IGNORED):
    config = hypercorn.Config.from_mapping(bind=f"127.0.0.1:{port}", graceful_timeout=0)
    await hypercorn.trio.serve(app, config, task_status=task_status)


async def main(args):
    async with contextlib.AsyncExitStack() as stack:
        shop = stack.enter_context(contextlib.closing(Shop(args.database)))
        if args.model is None:
            from trio_agents import local  # only this way needs the `local` extra

            desk = make_desk(await stack.enter_async_context(local.serve()), shop, Steer())
        else:
            desk = make_desk(args.model, shop)
        await serve(make_app(desk, shop, Store(args.database), args.quota), args.port)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="such as openai:gpt-6-luna (default: a local one)")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--database", default=HERE / "chat.sqlite3")
    parser.add_argument("--quota", type=int, default=200, help="a user's model requests a month")
    args = parser.parse_args()
    try:
        build_page()
        trio.run(main, args)
    except* (AgentError, OSError, OverflowError, sqlite3.Error, ModuleNotFoundError) as errors:
        while isinstance(errors, ExceptionGroup):  # from Hypercorn's nurseries
            errors = errors.exceptions[0]
        print(f"error: {errors}", file=sys.stderr)
        raise SystemExit(1) from None
    except* KeyboardInterrupt:
        pass
