# What do the optimizer, precision, accumulation count, replicas and schedule do to the MLP's pipeline?
#
#   ipu-optim bench --vary optimizer=sgd,adam,lamb,muon benchmarks/sweep.yaml
#   ipu-optim bench --vary task.dtype=float32,float16 --vary loss_scale=1024,auto benchmarks/sweep.yaml
#   ipu-optim bench --vary gradient_accumulation_count=4,16,64 --vary replicas=1,2,4 benchmarks/sweep.yaml
#   ipu-optim bench --vary trainer.pipeline.schedule=grouped,interleaved,sequential benchmarks/sweep.yaml
optimizer: adam
learning_rate: 0.001
gradient_accumulation_count: 16
task: workloads:mlp_task
