from ._ops import emit


def print_tensor(input, name=""):
    return emit("IpuPrintTensor", input, payload=name)
