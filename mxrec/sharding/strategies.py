"""Spreads a table over the ranks or the parameter servers, and refuses any other way."""

from __future__ import annotations

from typing import Callable, Sequence

import tensorflow.compat.v1 as tf

from mxrec.backends.interface import Backend, Store
from mxrec.backends.native import NativeBackend
from mxrec.config import checks
from mxrec.config.table_spec import ShardSpec, TableSpec
from mxrec.runtime import state
from mxrec.runtime.ranks import world
from mxrec.sharding.data_parallel import DataParallel
from mxrec.sharding.model_parallel import ModelParallel
from mxrec.sharding.servers.placement import find_servers
from mxrec.sharding.servers.store import ServerStore

_STORES = {store.strategy: store for store in (ModelParallel, DataParallel)}

# Gives the specs of the shards with these numbers, of so many in all.
MakeShards = Callable[[Sequence[int], int], Sequence[ShardSpec]]


def distribute(
    spec: TableSpec, make_shards: MakeShards, backend: Backend
) -> tuple[Store, ShardSpec]:
    """The store of a whole table, and the spec of this rank's shard or of the first server's."""
    check_strategy(checks.about(spec.name))
    servers = find_servers()
    if servers:
        _check_servers(spec, backend)
        shards = make_shards(range(len(servers)), len(servers))
        is_fixed = not spec.trainable and shards[0].weights is not None
        return ServerStore(shards, servers, backend, is_fixed), shards[0]
    runtime = state.current()
    (shard,) = make_shards([runtime.rank], runtime.size)
    communicator = world.communicator()
    if communicator.size == 1:
        return backend.create_shard(shard), shard
    return _STORES[spec.distribution_strategy](shard, backend, communicator), shard


def check_strategy(prefix: str) -> None:
    """Raises `RuntimeError` in a `tf.distribute` strategy whose replicas cannot share a table."""
    strategy = tf.distribute.get_strategy()
    name, replicas = type(strategy).__name__, strategy.num_replicas_in_sync
    classes = [base.__name__ for base in type(strategy).__mro__]
    if any(each.startswith("ParameterServerStrategy") for each in classes):
        raise RuntimeError(
            f"{prefix}a ParameterServerStrategy cannot use it. For parameter servers, build a "
            "session's graph under tf.train.replica_device_setter, or give an Estimator a "
            "TF_CONFIG and no strategy. For Keras, start one process for each worker with mpiexec"
        )
    with tf.init_scope():
        is_keras = tf.executing_eagerly()
    is_shared = is_keras and "MirroredStrategy" in classes and state.current().size == 1
    if (replicas > 1 and not is_shared) or any(each.startswith("TPU") for each in classes):
        raise RuntimeError(
            f"{prefix}of the tf.distribute strategies, only a MirroredStrategy in a Keras job of "
            f"one process can use it, got {name} with {replicas} replicas. Start one process for "
            "each with mpiexec"
        )


def _check_servers(spec: TableSpec, backend: Backend) -> None:
    ranks, obstacle = state.current().size, ""
    if ranks > 1:
        obstacle = f"be shared by {ranks} MPI ranks too; start each task on its own, without MPI"
    elif spec.distribution_strategy != "MP":
        obstacle = 'have distribution_strategy="DP", as workers keep no copies; leave that out'
    elif not isinstance(backend, NativeBackend):
        obstacle = 'have the device back end; set backend = "native" in the config file'
    if obstacle:
        raise ValueError(f"{checks.about(spec.name)}on parameter servers it cannot {obstacle}")
