"""Found as `onnxruntime.capi` where `holdall.ort` has taken that name in `sys.modules`."""
