"""Digits on parameter servers, with `optimizer()` and no pipeline.

    python examples/parameter_server.py --listen-on-all-interfaces --stagger 1
    python examples/parameter_server.py --listen-on-all-interfaces --synchronous --checkpoints runs/digits

That starts one server and two workers on this host. On several hosts, run it once for each task with TF_CONFIG set.

TensorFlow's servers listen on every interface with no authentication, even if the cluster names only 127.0.0.1. So a
cluster on one host needs that flag and a trusted network, or else a network namespace that has only loopback:

    unshare -rn sh -c 'ip link set lo up && python examples/parameter_server.py'
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import time
from typing import Any

import numpy as np
import tensorflow as tf
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import ipu_optim

v1 = tf.compat.v1
BATCH = 32
LOOPBACK = re.compile(r"([\w.-]*localhost[\w.]*|127\.[\d.]+|\[([0:]+1|::ffff:127\.[\d.]+)\]):\d+", re.IGNORECASE)


def work(server: tf.distribute.Server, cluster: tf.train.ClusterSpec, index: int, args: argparse.Namespace) -> None:
    workers, chief, device = cluster.num_tasks("worker"), index == 0, f"/job:worker/task:{index}"
    images, labels = load_digits(return_X_y=True)
    train_x, test_x, train_y, test_y = train_test_split(
        images / 16, labels, test_size=360, stratify=labels, random_state=0
    )
    own_x, own_y = train_x[index::workers], train_y[index::workers]

    with v1.device(v1.train.replica_device_setter(worker_device=device, cluster=cluster)):
        x, y = v1.placeholder(tf.float32, [None, 64]), v1.placeholder(tf.int64, [None])
        logits = dense(tf.nn.relu(dense(x, 128, "hidden")), 10, "output")
        loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, logits))
        accuracy = tf.reduce_mean(tf.cast(tf.equal(tf.argmax(logits, 1), y), tf.float32))
        schedule = {"schedule": "cosine", "initial": 0.01, "decay_steps": args.steps}
        optimizer, hooks = ipu_optim.adam(schedule, loss_scale=512, clip_norm=1.0).optimizer(), []
        if args.synchronous:
            optimizer = v1.train.SyncReplicasOptimizer(optimizer, workers)
            # With no spare tokens, each update takes one gradient from each worker.
            hooks.append(optimizer.make_session_run_hook(chief, num_tokens=0))
        global_step = v1.train.get_or_create_global_step()
        train = optimizer.minimize(loss, global_step)
        with tf.device("/job:ps/task:0"):
            finished = tf.queue.FIFOQueue(workers, tf.bool, [[]], shared_name="finished")
            report, wait_for_all = finished.enqueue(True), finished.dequeue_many(workers)

    config = v1.ConfigProto(device_filters=["/job:ps", device], operation_timeout_in_ms=int(args.timeout * 1000))
    if not chief:
        wait_for_the_chief(server, config, args.timeout)
    with v1.train.MonitoredTrainingSession(
        server.target,
        chief,
        args.checkpoints,  # Only the chief saves and restores.
        hooks=hooks,
        config=config,
        save_checkpoint_steps=100,
        save_summaries_steps=None,
        log_step_count_steps=None,
        max_wait_secs=args.timeout,
        stop_grace_period_secs=1,
    ) as monitored:

        def run(*arguments: Any) -> Any:
            """Run without the hooks."""
            return monitored.run_step_fn(lambda step_context: step_context.session.run(*arguments))

        time.sleep(index * args.stagger)
        while (step := run(global_step)) < args.steps:
            batch = np.random.RandomState([index, step]).randint(len(own_y), size=BATCH)
            monitored.run(train, {x: own_x[batch], y: own_y[batch]})
        run(report)
        if chief:
            run(wait_for_all)
            score, final_loss = run([accuracy, loss], {x: test_x, y: test_y})
            print(f"held-out accuracy: {score:.1%}, loss: {final_loss:.6f}", flush=True)


def wait_for_the_chief(server: tf.distribute.Server, config: Any, timeout: float) -> None:
    """Wait until the variables have values. A monitored session looks only every 30 s, and so fails a short timeout."""
    missing, deadline = v1.report_uninitialized_variables(v1.global_variables()), time.monotonic() + timeout
    with v1.Session(server.target, config=config) as session:
        while session.run(missing).size:
            if time.monotonic() > deadline:
                raise tf.errors.DeadlineExceededError(None, None, "The chief has not initialized the variables.")
            time.sleep(0.1)


def dense(x: tf.Tensor, units: int, name: str) -> tf.Tensor:
    kernel = v1.get_variable(f"{name}/kernel", [x.shape[1], units], initializer=v1.initializers.he_normal(seed=1))
    return x @ kernel + v1.get_variable(f"{name}/bias", [units], initializer=v1.zeros_initializer())


def launch(workers: int) -> int:
    """Run this script once for each task, until the workers are done or any task fails."""
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(1 + workers)]
        addresses = [f"127.0.0.1:{each.getsockname()[1]}" for each in sockets]
    cluster = {"ps": addresses[:1], "worker": addresses[1:]}
    tasks = [{"type": job, "index": index} for job in cluster for index in range(len(cluster[job]))]
    configs = [json.dumps({"cluster": cluster, "task": task}) for task in tasks]
    processes = [subprocess.Popen([sys.executable, *sys.argv], env={**os.environ, "TF_CONFIG": c}) for c in configs]
    try:
        while True:
            codes = [process.poll() for process in processes]
            if any(codes):
                print("A task has failed, so all are stopped.", file=sys.stderr)
                return 1
            if None not in codes[1:]:
                return 0
            time.sleep(0.1)
    finally:
        for process in processes:
            process.kill()
            process.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--workers", type=int, help="how many to start here, without TF_CONFIG (default: 2)")
    parser.add_argument("--synchronous", action="store_true", help="average all workers' gradients in each update")
    parser.add_argument("--stagger", type=float, default=0, help="seconds between the starts of asynchronous workers")
    parser.add_argument("--steps", type=int, default=600, help="updates in all")
    parser.add_argument("--timeout", type=float, default=300, help="seconds to wait for another task")
    parser.add_argument("--checkpoints", help="a folder to save to and resume from")
    parser.add_argument("--listen-on-all-interfaces", action="store_true", help="let a local cluster open its ports")
    args = parser.parse_args()
    if args.synchronous and args.stagger:
        parser.error("--stagger is for asynchronous training: synchronous workers wait for each other.")
    resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    is_task = bool(resolver.cluster_spec())
    address = resolver.cluster_spec().task_address(resolver.task_type, resolver.task_id) if is_task else "127.0.0.1:0"
    if LOOPBACK.fullmatch(address) and len(socket.if_nameindex()) > 1 and not args.listen_on_all_interfaces:
        parser.error(
            "TensorFlow cannot listen on loopback alone, and would open ports on every interface, with no "
            "authentication. Use a private network namespace (see --help), or give --listen-on-all-interfaces."
        )
    if not is_task:
        sys.exit(launch(2 if args.workers is None else args.workers))
    if args.workers not in (None, resolver.cluster_spec().num_tasks("worker")):
        parser.error("--workers differs from the number of workers in TF_CONFIG. Leave it out.")

    server = tf.distribute.Server(resolver.cluster_spec(), resolver.task_type, resolver.task_id)
    if resolver.task_type == "ps":
        server.join()
    try:
        with tf.Graph().as_default():
            work(server, resolver.cluster_spec(), resolver.task_id, args)
    except tf.errors.DeadlineExceededError:
        print(f"Another task has died, or has not answered for {args.timeout:g} s. Restart them all.", file=sys.stderr)
        os._exit(1)  # TensorFlow's threads would wait for it for ever.


if __name__ == "__main__":
    main()
