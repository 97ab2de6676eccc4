"""`npu_fusion_attention` and its grad operator."""
