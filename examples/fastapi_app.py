"""A web app that enqueues jobs, awaits them, and streams their progress to the browser.

rqlimit worker examples.fastapi_app
uvicorn examples.fastapi_app:api
"""

import asyncio
import json
from collections.abc import AsyncIterator

from fastapi import FastAPI, HTTPException, Request
from fastapi.responses import HTMLResponse, JSONResponse, StreamingResponse

import rqlimit
from rqlimit import current, task

api = FastAPI()

PAGE = """<!doctype html>
<title>Reports</title>
<button>Build a report</button> <progress value="0"></progress> <output></output>
<script>
  const [button, bar, output] = document.querySelectorAll("button, progress, output");
  button.onclick = async () => {
    const { id } = await (await fetch("/reports?tenant=acme&pages=40", { method: "POST" })).json();
    const events = new EventSource(`/reports/${id}/updates`);
    events.onmessage = ({ data }) => Object.assign(bar, JSON.parse(data));
    events.addEventListener("end", async () => {
      events.close();
      output.textContent = await (await fetch(`/reports/${id}`)).text();
    });
  };
</script>
"""


@task(concurrency=2, key="tenant")
async def build_report(tenant: str, pages: int) -> str:
    if pages < 1:
        raise ValueError("A report needs a page.")
    for page in range(1, pages + 1):
        await asyncio.sleep(0.05)
        current().progress(max=pages, value=page)
    return f"{pages} pages for {tenant}"


@api.get("/", response_class=HTMLResponse)
async def index() -> str:
    return PAGE


@api.post("/reports", status_code=202)
async def order_report(tenant: str, pages: int) -> dict[str, str]:
    job = await build_report.aenqueue(tenant, pages)
    return {"id": job.id}


@api.get("/reports/{job_id}")
async def await_report(job_id: str, timeout: float = 30) -> JSONResponse:
    job = rqlimit.app.job(job_id)
    try:
        return JSONResponse({"report": await job.aresult(timeout=max(0, min(timeout, 60)))})
    except rqlimit.ResultTimeout:
        return JSONResponse({"status": await job.astatus()}, 202)
    except (rqlimit.TaskFailed, rqlimit.JobCancelled):
        raise HTTPException(500, "The report could not be built.") from None


@api.get("/reports/{job_id}/updates")
async def stream_updates(job_id: str) -> StreamingResponse:
    job = rqlimit.app.job(job_id)
    await job.astatus()  # Once the stream has begun, it is too late for a 404.

    async def events() -> AsyncIterator[str]:
        async for update in job.updates():
            yield f"data: {json.dumps(update)}\n\n"
        yield f"event: end\ndata: {await job.astatus()}\n\n"

    return StreamingResponse(events(), media_type="text/event-stream")


@api.exception_handler(rqlimit.JobNotFound)
async def not_found(request: Request, error: Exception) -> JSONResponse:
    return JSONResponse({"detail": "There is no such report."}, 404)
