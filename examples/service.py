"""Recommendations over HTTP: `ZIPFACT_MODEL=m.zipfact uvicorn service:create_app --factory --app-dir examples`.

It has no authentication, and a user's list says something of their history, so keep it behind your own.
"""

import os
from typing import Annotated

from fastapi import FastAPI, HTTPException, Query, Request
from fastapi.responses import JSONResponse

import zipfact as zf

Length = Annotated[int, Query(ge=1, le=100)]
Items = Annotated[list[str], Query(max_length=1000)]


def create_app(path: str | None = None) -> FastAPI:
    # One Ranker serves all of the server's threads. The counts themselves stay on the disk.
    ranker, app = zf.Ranker(zf.load(path or os.environ["ZIPFACT_MODEL"], history="seen")), FastAPI()

    @app.exception_handler(zf.InputError)
    def refuse(request: Request, error: zf.InputError) -> JSONResponse:
        return JSONResponse({"detail": str(error)}, status_code=400)

    @app.get("/users/{user}/top")
    def top(user: str, n: Length = 10, region: str | None = None) -> dict[str, list]:
        if user not in ranker:
            raise HTTPException(404, "No such user. Ask /top?item=... with the items that they have had.")
        return ranker.top(user, n, region=region)._asdict()

    @app.get("/top")
    def top_for(item: Items = (), n: Length = 10, region: str | None = None) -> dict[str, list]:
        return ranker.top_for(item, n, region=region)._asdict()

    @app.get("/items/{item}/similar")
    def similar(item: str, n: Length = 10) -> dict[str, list]:
        return ranker.similar_items(item, n)._asdict()

    return app
