"""The rows' part of one call of a Keras optimizer."""

from __future__ import annotations

import functools
import itertools
from typing import Any, Mapping, Sequence

import tensorflow as tf

from mxrec.compat.keras import versions
from mxrec.embedding.table.sets import update_tables
from mxrec.embedding.table.sums import own_shard
from mxrec.keras import claims, ownership, rules
from mxrec.keras.claims import Claims, Sums
from mxrec.keras.proxy import Proxy
from mxrec.runtime import scopes


def limits_of(optimizer: Any) -> dict[str, Any]:
    """The clipping that an optimizer does, in order. Only a legacy one does more than one kind."""
    is_legacy = versions.is_legacy(optimizer)
    norms = ["clipnorm", "global_clipnorm"]
    names = ["clipvalue", *norms] if is_legacy else [*norms, "clipvalue"]
    given = [name for name in names if getattr(optimizer, name)]
    return {name: getattr(optimizer, name) for name in (given if is_legacy else given[:1])}


def take_over(optimizer: Any, proxies: Sequence[Proxy]) -> None:
    """Makes a Keras optimizer the owner of the state of the tables that follow it."""
    for proxy in proxies:
        proxy.ownership.give_to(optimizer if proxy.optimizer is None else None)


class Step:
    """Finds the gradients that some tokens stand for, and applies them when `finish` is called.

    Where a graph shows which gradients those are, the step is a few ops. Otherwise each half of
    it calls Python. If the optimizer accumulates, the tables keep the sums, so saves hold them.

    Args:
      optimizer: the Keras optimizer, before it has counted this call.
      given: for each table, one token from each replica.
      share: what this rank's gradients are multiplied by as the ranks add them.
    """

    def __init__(
        self,
        optimizer: Any,
        given: Mapping[Proxy, Sequence[tf.Tensor]],
        share: float,
    ) -> None:
        self._proxies, self._share = list(given), share
        self._limits = limits_of(optimizer)
        self._runs = getattr(optimizer, "gradient_accumulation_steps", None) or 1
        self._factor = 1 / (getattr(optimizer, "loss_scale_factor", None) or 1)
        self._check(optimizer)
        self._trainer_of = rules.trainers(self._proxies, optimizer)
        self._trainers = list({id(each): each for each in self._trainer_of.values()}.values())
        for proxy in self._proxies if self._runs > 1 else ():
            _warn_of_lost_sums(proxy, optimizer, self._runs)
        take_over(optimizer, self._proxies)
        with_state = [proxy for proxy in given if self._trainer_of[proxy].keeps_state]
        for proxy in with_state:
            proxy.ownership.keeps_state = True
        with scopes.host():
            self._checks = ownership.checks_in_graph(optimizer, [p.table for p in with_state])
            self._calls = tf.cast(tf.convert_to_tensor(versions.counter(optimizer)), tf.int64)
            steps = self._calls if self._runs == 1 else self._calls // self._runs
            self._values = [trainer.read(steps) for trainer in self._trainers]
            self._claims = claims.traced(given)
            if self._claims is not None:
                self._claims = self._for_step(self._claims, self._calls)
            else:
                inputs = [self._calls, *(tf.add_n(list(each)) for each in given.values())]
                self._calls = claims.in_python(self, Step._hold, inputs, tf.int64)

    def _check(self, optimizer: Any) -> None:
        for proxy in self._proxies:
            about = proxy.table.about
            if getattr(optimizer, "use_ema", False):
                raise ValueError(
                    f"{about}use_ema cannot average its rows; leave it out of the optimizer"
                )
            if getattr(optimizer, "gradient_transformers", None):
                raise ValueError(
                    f"{about}gradient_transformers cannot reach its rows; change the gradients in "
                    "the step, before apply_gradients"
                )
            if proxy.optimizer is not None and proxy.optimizer.rule.runs > 1:
                for name in [*self._limits, *["gradient_accumulation_steps"] * (self._runs > 1)]:
                    raise ValueError(
                        f"{about}its layer's optimizer accumulates, so {name} cannot hold for its "
                        "rows. Pass gradient_accumulation_steps to the Keras optimizer in place of "
                        "accumulation_steps"
                    )

    def first(self) -> list[Any]:
        """The ops that refuse a step, for which the step on the dense weights should wait."""
        is_held = self._claims is None and not tf.executing_eagerly()
        return [*self._checks, *[self._calls] * is_held]

    def finish(self, dense_squares: Any = 0.0) -> Any:
        """Takes the step, if one is due. Gives the factor by which `global_clipnorm` has clipped.

        `dense_squares` is the square of the norm of the other gradients.
        """
        with scopes.host(), tf.control_dependencies(self._checks):
            self._order_lookups()
            if self._claims is None:
                inputs = [self._calls, tf.cast(dense_squares, tf.float32)]
                inputs += itertools.chain(*self._values)
                return tf.reshape(claims.in_python(self, Step._apply_held, inputs, tf.float32), [])
            apply = functools.partial(self._apply, self._claims, self._values, dense_squares)
            if self._runs == 1:
                return apply()

            def apply_in_branch() -> tf.Tensor:
                self._order_lookups()
                return tf.convert_to_tensor(apply())

            return tf.cond(self._is_due(), apply_in_branch, lambda: tf.ones([]))

    def _order_lookups(self) -> None:
        if getattr(tf.compat.v1.get_default_graph(), "is_control_flow_graph", False):
            for proxy in self._proxies:
                proxy.hold_back_lookups()

    def _is_due(self) -> tf.Tensor:
        return tf.reshape((self._calls + 1) % self._runs == 0, [])

    def advance(self) -> None:
        """Stands in for Keras's step where there is no dense gradient, but does not count it."""
        for trainer, values in zip(self._trainers, self._values):
            if trainer.advance is not None:
                trainer.advance(values, self._is_due())
                return

    def _for_step(self, given: Claims, calls: tf.Tensor) -> Claims:
        """What the step is to apply if it is due, given this call's gradients."""
        given = {p: claims.times(own, self._factor, self._share) for p, own in given.items() if own}
        if self._runs == 1:
            return given
        sums = claims.summed(given, tf.stack([tf.constant(self._runs, tf.int64), calls]))
        return {proxy: [proxy.combined_claim(*each)] for proxy, each in sums.items()}

    def _hold(self, calls: tf.Tensor, *sums: tf.Tensor) -> tf.Tensor:
        given = {proxy: proxy.redeem(each.numpy()) for proxy, each in zip(self._proxies, sums)}
        if self._runs > 1:  # A token that was multiplied by 0 claims nothing.
            given = {proxy: own or proxy.no_gradient for proxy, own in given.items()}
        is_due = (int(calls) + 1) % self._runs == 0
        for proxy, own in self._for_step(given, calls).items():
            if is_due:
                proxy.held = own
            else:
                proxy.no_gradient = own
        return calls

    def _apply_held(self, calls: tf.Tensor, dense_squares: tf.Tensor, *flat: tf.Tensor) -> Any:
        if (int(calls) + 1) % self._runs:
            return 1.0
        held = {proxy: proxy.held for proxy in self._proxies if proxy.held}
        for proxy in held:
            proxy.held = []
        each = iter(flat)
        return self._apply(held, [[next(each) for _ in own] for own in self._values], dense_squares)

    def _apply(self, given: Claims, values: Sequence[rules.Values], dense_squares: Any) -> Any:
        to_sum = {
            proxy: own
            for proxy, own in given.items()
            if self._limits or any(claim.is_combined for claim in own)
        }
        sums, scale = self._clip(claims.summed(to_sum), dense_squares) if to_sum else ({}, 1.0)
        for trainer, own_values in zip(self._trainers, values):
            tables = {}
            for proxy in (each for each in given if self._trainer_of[each] is trainer):
                is_summed = proxy in sums
                own = [sums[proxy]] if is_summed else list(map(proxy.gradient_of, given[proxy]))
                if trainer.rate_in_gradient:
                    own = [(context, gradient * own_values[0]) for context, gradient in own]
                tables[own_shard(proxy.table) if is_summed else proxy.table] = own
            numbers = functools.partial(trainer.numbers, own_values)
            update_tables(trainer.rule(own_values), numbers, tables, together=True)
        return scale

    def _clip(self, sums: Sums, dense_squares: Any) -> tuple[Sums, Any]:
        """Clips each table's gradient as Keras clips a variable's."""
        scale, rows = 1.0, {proxy: each for proxy, (_, each) in sums.items()}
        for name, limit in self._limits.items():
            if name == "clipvalue":
                rows = {p: tf.clip_by_value(each, -limit, limit) for p, each in rows.items()}
                continue
            squares = claims.over_shards({p: 2 * tf.nn.l2_loss(each) for p, each in rows.items()})
            if name == "global_clipnorm":
                scale = _shrinking(sum(squares) + dense_squares, limit)
            scales = [_shrinking(own, limit) if name == "clipnorm" else scale for own in squares]
            rows = {proxy: each * by for (proxy, each), by in zip(rows.items(), scales)}
        return {proxy: (sums[proxy][0], each) for proxy, each in rows.items()}, scale


def _warn_of_lost_sums(proxy: Proxy, optimizer: Any, runs: int) -> None:
    with tf.init_scope():
        if not proxy.ownership.is_loaded or versions.counter(optimizer).numpy() % runs == 0:
            return
        with proxy.table.store.contents(None).snapshot() as snapshot:
            has_sums = snapshot.progress.counters.get("accumulated")
    if not has_sums:
        proxy.warn_once(
            "it was loaded between two of its optimizer's gradient_accumulation_steps, from a file "
            "that holds none of its accumulated gradients; this step goes without them"
        )


def _shrinking(squares: Any, limit: Any) -> tf.Tensor:
    return limit / tf.maximum(tf.sqrt(squares), float(limit))
