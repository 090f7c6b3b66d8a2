"""One table's shard on one parameter server, as a client's graph reaches it.

A variable on the server owns the shard. It is named for the table, so the graphs of all tasks share
it, and it is gone when the server restarts. A handle is only ever used on the server that gave it.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import secrets
from typing import Any, Callable, Iterator, Sequence

import numpy as np
import tensorflow.compat.v1 as tf

from mxrec.backends.index import create_inputs
from mxrec.backends.native import NativeShard
from mxrec.compat.scratch import only_if
from mxrec.config.table_spec import ShardSpec
from mxrec.runtime import scopes
from mxrec.runtime.native import ops, optional_input, shaped
from mxrec.runtime.op_types import OWNER_VARIABLE
from mxrec.sharding.servers import encoding, placement

# A meta graph leaves out a collection whose key is no string.
_CLIENT = ("mxrec", "client of parameter servers")


class Client:
    """The default graph as its servers know it. Use `Client.current()`."""

    def __init__(self) -> None:
        self.number = secrets.randbits(62) + 1
        self._channels: dict[str, tuple[tf.Tensor, tf.Tensor, tf.Tensor]] = {}

    @classmethod
    def current(cls) -> Client:
        if not tf.get_collection(_CLIENT):
            tf.add_to_collection(_CLIENT, cls())
        return tf.get_collection(_CLIENT)[0]

    def connect(self, server: str) -> None:
        """One op serves all tables, as a session takes long to prepare each new kind of run."""
        if server not in self._channels:
            with placement.on(server), scopes.host():
                handle = tf.placeholder(tf.int64, [], "handle")
                request = tf.placeholder(tf.uint8, [None], "request")
                self._channels[server] = handle, request, ops.mxrec_call_shard(handle, request)

    def call(
        self, sess: tf.Session, server: str, handle: int, command: str, **arguments: Any
    ) -> tuple[Any, dict[str, np.ndarray]]:
        """Runs a method of `service.ServedShard`, and gives its result and its arrays."""
        fed_handle, fed_request, reply = self._channels[server]
        request = encoding.request(self.number, command, **arguments)
        return encoding.decode(
            sess.run(reply, {fed_handle: handle, fed_request: request}).tobytes()
        )


class _AtHandle(NativeShard):
    """The native back end's ops, for a shard that exists already."""

    def __init__(self, spec: ShardSpec, handle: tf.Tensor) -> None:
        self.spec, self._handle = spec, handle

    def handle(self) -> tf.Tensor:
        return self._handle


class RemoteShard:
    """Each method builds its ops on the server.

    Attributes:
      options: those that the server's shard must have, if a new chief is to keep it.
    """

    def __init__(self, spec: ShardSpec, server: str) -> None:
        spec = dataclasses.replace(spec, host_capacity=0)  # The host is the top tier.
        self.spec, self.server, self.client = spec, server, Client.current()
        self.client.connect(server)
        self.form = [spec.dim, spec.shard, spec.shards]
        self.options = _plain_fields(spec)
        name = f"mxrec_{spec.name}/shard_{spec.shard}/{OWNER_VARIABLE}"
        make_block = spec.initial_values.block
        with self.scope():
            self._variable = tf.raw_ops.VarHandleOp(
                dtype=tf.int64, shape=[], shared_name=name, name=OWNER_VARIABLE
            )
            self._block = optional_input(None if make_block is None else make_block(), tf.float32)
            # The server cannot call this process for them, so the graph holds them.
            self._weights = [tf.constant(array) for array in spec.weights or ()]

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        with placement.on(self.server), scopes.host():
            yield

    def handle(self) -> tf.Tensor:
        with self.scope():
            return shaped(tf.raw_ops.ReadVariableOp(resource=self._variable, dtype=tf.int64), [])

    def exists(self) -> tf.Tensor:
        with self.scope():
            return tf.raw_ops.VarIsInitializedOp(resource=self._variable)

    def is_ready(self) -> tf.Tensor:
        """Whether it exists, and this client may use it."""
        with self.scope():
            form, client = np.array(self.form, np.int64), self.client.number
            has = self._or_zero(lambda: ops.mxrec_has_access(form, client, self.handle()))
            return shaped(has, []) > 0

    def call(self, command: str, handle: tf.Tensor | None = None, **arguments: Any) -> tf.Operation:
        """An op that runs a command of `service`."""
        with self.scope():
            request = encoding.request(self.client.number, command, **arguments)
            return ops.mxrec_call_shard(self.handle() if handle is None else handle, request).op

    def create(self) -> tf.Operation:
        """Makes a new shard, in place of any that the server has. Only this client may use it."""
        with self.scope():
            with tf.control_dependencies([self.call("retire", self._or_zero(self.handle))]):
                inputs = create_inputs(self.spec, "host")
                handle = shaped(ops.mxrec_create_shard(block=self._block, **inputs), [])
            started = self.call("start", handle, name=self.spec.name, options=self.options)
            with tf.control_dependencies([started]):
                return tf.raw_ops.AssignVariableOp(resource=self._variable, value=handle)

    def with_weights(self, made: tf.Operation) -> tf.Operation:
        """An op that goes on from `made` to write the weights, if the shard takes them."""
        if not self._weights:
            return made
        with self.scope(), tf.control_dependencies([made]):
            takes = shaped(ops.mxrec_takes_weights(self.handle()), []) > 0
            return only_if(takes, lambda: ops.mxrec_upsert_weights(self.handle(), *self._weights))

    def reinitialize(self) -> tf.Operation:
        with self.scope():
            return ops.mxrec_reinitialize(self.handle()).op

    def _or_zero(self, build: Callable[[], tf.Tensor]) -> tf.Tensor:
        """An int64 scalar that needs the shard, or 0 in a run that finds none."""
        zero, present = tf.raw_ops.Switch(data=np.int64(0), pred=self.exists())
        with tf.control_dependencies([tf.identity(present)]):
            value = build()
        return tf.raw_ops.Merge(inputs=[value, zero]).output


@contextlib.contextmanager
def reached(
    shards: Sequence[RemoteShard], opens: bool = False, handles: Sequence[tf.Tensor] = ()
) -> Iterator[list[NativeShard]]:
    """A scope for ops on some shards of one server, which fail unless this client may use those.

    With `opens`, the chief's run lets the workers in. `handles` are given if they were read before.
    """
    with shards[0].scope():
        handles = handles or [shard.handle() for shard in shards]
        forms = np.array([shard.form for shard in shards], np.int64)
        check = ops.mxrec_require_access(forms, shards[0].client.number, int(opens), handles)
        with tf.control_dependencies([check]):
            yield [_AtHandle(shard.spec, handle) for shard, handle in zip(shards, handles)]


def _plain_fields(spec: ShardSpec) -> dict[str, Any]:
    """As JSON gives them back. Seeds are left out, as a task that restarts may draw another."""
    first = spec.initial_values
    fields = {field.name: getattr(spec, field.name) for field in dataclasses.fields(spec)}
    del fields["weights"], fields["initial_values"], fields["rounding_seed"]
    return {
        **fields,
        "default_value": np.ravel(spec.default_value).tolist(),
        "folder": os.fsdecode(spec.folder),
        "initializer": f"{first.distribution}({first.center}, {first.scale})",
    }
