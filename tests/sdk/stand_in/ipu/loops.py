from ._functions import as_list, call, trace


def repeat(n, body, inputs=None, infeed_queue=None, use_while_v1=True):
    def iteration(*carried):
        results = as_list(body(*carried, *(as_list(infeed_queue._dequeue()) if infeed_queue else ())))
        return results if len(results) != 1 else results[0]

    return call("Repeat", *trace("repeat", iteration, inputs or [], capture_tensors=True), count=n)
