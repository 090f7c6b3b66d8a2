from tests.device.stand_in import npu

npu.current.load()
