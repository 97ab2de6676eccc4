"""TRL's DPO, KTO, reward, GRPO, RLOO and distillation trainers, packed and context-parallel.

No loss is computed here. The ranks of a replica hold the same padded batch, and each pass of a model over it is packed,
sharded, and gathered back into that shape. TRL's own code then computes the same loss on each of them.
"""
