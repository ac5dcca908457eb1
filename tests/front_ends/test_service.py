"""The web service of examples/, in this process."""

import runpy

import pytest
from fastapi.testclient import TestClient

import zipfact as zf

from support import ROOT


@pytest.mark.parametrize("model", [zf.models.HPF(factors=2), zf.models.Stack(chains=1, members=["item-item"])])
def test_it_answers_as_the_library_does(model, tmp_path, monkeypatch):
    fit = zf.fit(model, zf.read(ROOT / "examples" / "visits.csv", items=ROOT / "examples" / "venues.csv"))
    fit.save(tmp_path / "m")
    monkeypatch.setenv("ZIPFACT_MODEL", str(tmp_path / "m"))
    client, ranker = TestClient(runpy.run_path(ROOT / "examples" / "service.py")["create_app"]()), zf.Ranker(fit)
    assert (
        client.get("/users/user-0/top?n=3&region=city-1").json() == ranker.top("user-0", 3, region="city-1")._asdict()
    )
    assert client.get("/top?item=venue-1&item=venue-2").json() == ranker.top_for(["venue-1", "venue-2"])._asdict()
    assert client.get("/top").json() == ranker.top_for([])._asdict()
    assert client.get("/items/venue-1/similar").json() == ranker.similar_items("venue-1")._asdict()
    refused = "/users/nobody/top", "/items/nothing/similar", "/top?n=0"
    assert [client.get(path).status_code for path in refused] == [404, 400, 422]
