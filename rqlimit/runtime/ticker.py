"""Enqueues the jobs of schedules."""

from __future__ import annotations

import asyncio

from rqlimit._app import App


async def tick_forever(app: App, worker: str) -> None:
    await asyncio.Future()
