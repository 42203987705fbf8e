"""Shapes, strides, dtypes and scopes: values that need no device."""
