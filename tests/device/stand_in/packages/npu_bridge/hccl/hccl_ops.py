from tests.device.stand_in import npu


def allreduce(tensor, reduction, fusion=1, fusion_id=-1, group="hccl_world_group"):
    return npu.current.hcom_all_reduce(tensor, reduction, group)


def all_to_all_v(
    send_data,
    send_counts,
    send_displacements,
    recv_counts,
    recv_displacements,
    group="hccl_world_group",
):
    layout = [send_counts, send_displacements, recv_counts, recv_displacements]
    return npu.current.hcom_all_to_all_v(send_data, layout, group)
