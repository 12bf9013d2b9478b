"""`IPUConfig`, with every setting of Graphcore's. The manual says which of them act on the fallback."""

from __future__ import annotations

import enum

import tensorflow as tf

from ipu_optim.cpu._engine import arguments, program, system
from ipu_optim.cpu._engine.settings import Group, Settings, check_poplar_options
from ipu_optim.device import numbers
from ipu_optim.device.arithmetic import Behaviour
from ipu_optim.device.memory import RemoteMemory


class SelectionOrder(enum.Enum):
    AUTO, ZIGZAG, SNAKE, HOOF = range(4)


class ExecutionProfileType(enum.Enum):
    NO_PROFILE, DEVICE_PROFILE, IPU_PROFILE, TILE_PROFILE = range(4)


class DeviceConnectionType(enum.Enum):
    ALWAYS, ON_DEMAND, NEVER, PRE_COMPILE = range(4)


class MergeRemoteBuffersBehaviour(enum.Enum):
    NO_MERGING, MERGE, IF_BENEFICIAL = range(3)


class SchedulingAlgorithm(enum.Enum):
    CHOOSE_BEST, CLUSTERING, POST_ORDER, LOOK_AHEAD, SHORTEST_PATH = range(5)


class StochasticRoundingBehaviour(enum.Enum):
    OFF, ON, REPLICA_IDENTICAL_ONLY = range(3)

    @classmethod
    def from_bool(cls, value: bool) -> StochasticRoundingBehaviour:
        return cls.ON if value else cls.OFF


_SETTINGS = Group(
    auto_select_ipus=[],
    select_ipus=[],
    allow_recompute=False,
    selection_order=SelectionOrder.AUTO,
    serialization_output_folder="",
    compilation_poplar_options={},
    gcl_poplar_options={},
    convolutions=Group(poplar_options={}),
    matmuls=Group(poplar_options={}, clear_pass_type=False),
    pooling=Group(poplar_options={}),
    slices=Group(poplar_options={}),
    device_connection=Group(type=DeviceConnectionType.ALWAYS, version="", enable_remote_buffers=False),
    experimental=Group(
        always_rearrange_copies_on_the_host=False,
        enable_remote_buffer_embedding=False,
        enable_prng_stability=False,
        multi_replica_distribution=Group(process_index=0, process_count=0),
    ),
    floating_point_behaviour=Group(
        inv=False, div0=False, oflo=False, nanoo=False, set_all=False, esr=StochasticRoundingBehaviour.OFF
    ),
    io_tiles=Group(num_io_tiles=0, place_ops_on_io_tiles=False, available_memory_proportion=0.9),
    ipu_model=Group(compile_ipu_code=True, tiles_per_ipu=0, version="ipu2"),
    norms=Group(use_stable_statistics=False, experimental=Group(distributed_batch_norm_replica_group_size=1)),
    optimizations=Group(
        math=Group(fast=False, dot_strength=True),
        prefetch_data_streams=True,
        combine_embedding_lookups=False,
        combine_matmuls=False,
        enable_graph_outlining=True,
        merge_infeed_io_copies=True,
        maximum_cross_replica_sum_buffer_size=0,
        maximum_reduce_scatter_buffer_size=0,
        maximum_inter_ipu_copies_buffer_size=0,
        maximum_send_recv_cluster_size=0,
        maximum_reduce_many_buffer_size=0,
        maximum_all_gather_buffer_size=0,
        minimum_remote_tensor_size=128,
        merge_remote_buffers=MergeRemoteBuffersBehaviour.IF_BENEFICIAL,
        enable_gather_simplifier=True,
        triangular_solve_expander_block_size=0,
        cholesky_block_size=0,
        enable_fast_math=False,
        enable_dynamic_slice_replacement=True,
    ),
    scheduling=Group(
        algorithm=SchedulingAlgorithm.CHOOSE_BEST,
        maximum_scheduler_lookahead_depth=5,
        maximum_scheduler_search_space_size=64,
    ),
)


class IPUConfig(Settings):
    """The settings of the IPU system. IPUs beyond those that a program needs become its replicas."""

    def __init__(self) -> None:
        super().__init__(_SETTINGS)

    def configure_ipu_system(self, device: str = "cpu") -> None:
        configure_ipu_system(self, device)


def configure_ipu_system(config: IPUConfig, device: str = "cpu", reset_configuration: bool = True) -> None:
    if not isinstance(config, IPUConfig):
        raise TypeError(f"config must be an IPUConfig, not a {type(config).__name__}.")
    _check(config)
    behaviour, connection = config.floating_point_behaviour, config.device_connection
    counts = arguments.as_list(config.auto_select_ipus) or [None] * len(arguments.as_list(config.select_ipus))
    new = system.Configuration(
        tuple(counts or [1]),
        io_tiles=config.io_tiles.num_io_tiles > 0,
        overflow_is_visible=numbers.overflow_is_visible(behaviour),
        recomputes=bool(config.allow_recompute),
        remote_memory=RemoteMemory(
            connection.type is DeviceConnectionType.ALWAYS or connection.enable_remote_buffers,
            config.optimizations.minimum_remote_tensor_size,
        ),
        attaches_on_demand=connection.type is DeviceConnectionType.ON_DEMAND,
    )
    if not reset_configuration and system.state.configuration not in (None, new):
        message = "The system is already configured otherwise. Pass reset_configuration=True."
        raise tf.errors.FailedPreconditionError(None, None, message)
    program.configure(new, Behaviour.of(config))


def reset_ipu_configuration() -> None:
    program.configure(None, Behaviour())


def _check(config: IPUConfig) -> None:
    for key, value in config.to_dict().items():
        if key.endswith("poplar_options"):
            check_poplar_options(key, value)
    counts, ids = arguments.as_list(config.auto_select_ipus), arguments.as_list(config.select_ipus)
    connection, io_tiles = config.device_connection, config.io_tiles
    if counts and ids:
        raise ValueError("Both auto_select_ipus and select_ipus are set. Keep one of them.")
    if any(count < 1 for count in counts):
        raise ValueError(f"auto_select_ipus is {config.auto_select_ipus}: each device needs at least one IPU.")
    if len(set(ids)) != len(ids):
        raise ValueError(f"select_ipus is {ids}: name each device once.")
    if io_tiles.place_ops_on_io_tiles and not io_tiles.num_io_tiles:
        raise ValueError("io_tiles.place_ops_on_io_tiles needs I/O tiles. Set io_tiles.num_io_tiles.")
    if connection.type in (DeviceConnectionType.PRE_COMPILE, DeviceConnectionType.NEVER) and not connection.version:
        raise ValueError(f"device_connection.type is {connection.type.name}: also set device_connection.version.")
    group_size = config.norms.experimental.distributed_batch_norm_replica_group_size
    if group_size < 1:
        raise ValueError(f"distributed_batch_norm_replica_group_size is {group_size}: give at least 1.")
    if group_size > 1:
        raise NotImplementedError("The CPU fallback keeps batch statistics per replica. Leave the group size at 1.")
    if config.experimental.multi_replica_distribution.process_count > 1:
        raise NotImplementedError("The CPU fallback has no PopDist. Leave multi_replica_distribution unset.")
