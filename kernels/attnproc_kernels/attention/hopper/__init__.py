"""Attention in Gluon for compute capability 9.0.

Every kernel is warp-specialised. One producer warp feeds pipelines of shared-memory buffers through the copy engine
(TMA), and two or three consumer warpgroups, each with 64 rows of its own, run the tensor cores (wgmma) and the softmax.
While one consumer is busy with exponentials, another's products are in flight.
"""
