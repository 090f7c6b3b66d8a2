from tests.device.stand_in import npu


def set_iteration_per_loop(sess, train_op, iterations_per_loop=1):
    return npu.current.looped(train_op, iterations_per_loop)
