"""Stands in for `onnxruntime.capi`, where `holdall.ort` has taken the name `onnxruntime` in `sys.modules`."""
