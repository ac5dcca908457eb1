"""A NumPyro program under the tracer. A `scan` becomes its first step, and all the others side by side."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax.interpreters.partial_eval import dce_jaxpr
from numpyro import handlers
from numpyro.ops.pytree import PytreeTrace
from numpyro.primitives import Messenger

from zipfact.inference.compiler.densities import Law
from zipfact.inference.compiler.terms import UnreadableError
from zipfact.inference.compiler.tracing import Run, Statement
from zipfact.inference.elementwise.statements import Site
from zipfact.models.core.namespace import Array

_REFUSED = {
    "param": "has the param {name!r} (give it a prior or a fixed value)",
    "mutable": "has the mutable {name!r}",
    "prng_key": "draws random numbers of its own",
    "plate": "has a subsample_size in the plate {name!r} (take that out: svi draws its own minibatches)",
}


class _Handler(Messenger):  # type: ignore[misc]
    def __init__(self, run: "NumPyroRun", value_of: Callable[[Site, tuple[int, ...]], Array]) -> None:
        super().__init__()
        self.run, self.value_of, self.sites = run, value_of, list[Site]()

    def process_message(self, site: Site) -> None:
        if site["type"] == "sample":
            self.sites.append(site)
            if not site["is_observed"]:
                if site["value"] is not None:
                    raise UnreadableError(f"sets the latent site {site['name']!r} by substitute or replay")
                site["value"] = self.value_of(site, site["fn"].shape(site["kwargs"]["sample_shape"]))
        elif site["type"] == "control_flow":
            if site["fn"].__name__ != "scan_wrapper":
                raise UnreadableError("branches by cond (use jnp.where)")
            site["value"] = self.run.scanned(site["kwargs"]["substitute_stack"], *site["args"])
        elif site["type"] in _REFUSED and site["value"] is None:
            raise UnreadableError(_REFUSED[site["type"]].format(name=site.get("name")))

    def statements(self) -> dict[str, Statement]:
        def of(site: Site) -> Statement:
            scale = 1.0 if site["scale"] is None else site["scale"]
            return self.run.statement(site["name"], site["fn"], site["value"], site["is_observed"], scale)

        return {site["name"]: of(site) for site in self.sites}


class NumPyroRun(Run):
    framework = "numpyro"
    # Staged operations on the data cost nothing; but a shape that is worked out from the data needs them done at once.
    forms = ("staged", "eager", "numpy")

    def law(self, distribution: Any) -> Law:
        return Law(distribution, jnp.asarray, jnp.asarray)

    def to_jax(self, value: Any) -> Array:
        return jnp.asarray(value)

    def statements(self) -> dict[str, Statement]:
        self._in_scans: dict[str, Statement] = {}
        with jax.ensure_compile_time_eval():
            arguments = self.arguments(jnp.asarray, jnp.asarray)
        handler = _Handler(self, lambda site, shape: self.site(site["name"], site["fn"], shape))
        with numpyro.validation_enabled(False):
            with handler, nullcontext() if self.form == "staged" else jax.ensure_compile_time_eval():
                self.function(**arguments)
            found = handler.statements()
        # The log densities of a scan went out as factors, so that the handlers around it had their say.
        for name, inner in self._in_scans.items():
            found[name] = inner._replace(
                log_density=found.pop(next(key for key in found if key.endswith(f"{name} in scan"))).log_density
            )
        return found

    def scanned(self, stack: Any, step: Any, first: Any, inputs: Any, length: int | None, reverse: bool) -> Any:
        if reverse or any(kind != "condition" or callable(given) for kind, given in stack):
            raise UnreadableError("has a scan that runs in reverse, or is under substitute or replay")
        length = length or len(jax.tree.leaves(inputs)[0])
        given = {name: jnp.asarray(values) for _, data in stack for name, values in data.items()}
        sites: dict[str, Array] = {}

        def declared(site: Site, shape: tuple[int, ...]) -> Array:
            sites[site["name"]] = self.site(site["name"], site["fn"], (length, *shape))
            return sites[site["name"]][0]

        def once(carry: Any, own: Any, value_of: Any = None) -> tuple[Any, Any]:
            own_inputs, conditions, values = own
            handler = _Handler(self, value_of or (lambda site, _: values[site["name"]]))
            with handlers.block(), handler, handlers.condition(data=conditions):
                carry, outputs = step(carry, own_inputs)
            found = {name: (one.log_density.sum(), one.outside.sum()) for name, one in handler.statements().items()}
            return jax.tree.map(jnp.asarray, carry), (found, jax.tree.map(jnp.asarray, outputs))

        def steps(which: Any) -> Any:
            return jax.tree.map(lambda array: jnp.asarray(array)[which], (inputs, given, sites))

        given = {name: values for name, values in given.items() if values.shape[:1] == (length,)}
        second, head = once(first, steps(0), declared)
        # What a step hands on is either a function of its own sites and inputs, or a count that needs no latent.
        own = jax.vmap(lambda one: once(second, one)[0])(steps(slice(None)))
        counted = jax.lax.scan(lambda carry, one: (once(carry, one)[0], carry), second, steps(slice(1, None)))
        graph = jax.make_jaxpr(lambda carry: once(carry, steps(0))[0])(second).jaxpr
        leaves, structure = jax.tree.flatten(own)
        is_counted = [any(dce_jaxpr(graph, list(row))[1]) for row in np.eye(len(leaves), dtype=bool).tolist()]
        parts = list(zip(is_counted, leaves, *map(jax.tree.leaves, counted), strict=True))
        before = structure.unflatten([earlier if is_count else whole[:-1] for is_count, whole, _, earlier in parts])
        last = structure.unflatten([end if is_count else whole[-1] for is_count, whole, end, _ in parts])
        _, tail = jax.vmap(once)(before, steps(slice(1, None)))
        found, outputs = jax.tree.map(lambda one, rest: jnp.concatenate([one[None], rest]), head, tail)
        for name, (log_density, outside) in found.items():
            self._in_scans[name] = Statement(None, outside, None, {})
            numpyro.factor(f"{name} in scan", log_density.sum())
        return (length, None, last), (PytreeTrace({}), outputs)


RUN = NumPyroRun
