model: tiny-t5
schedule: {peak_lr: 3e-3, steps: 1000, shape: cosine}
folder: runs/${model}-${schedule.peak_lr}
