"""Descriptions of tensors: shapes, dtypes and layouts. Pure."""
