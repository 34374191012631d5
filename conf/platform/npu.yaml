name: npu
