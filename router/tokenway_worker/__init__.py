"""`tokenway worker`: an engine behind the gRPC or HTTP protocol of SGLang."""
