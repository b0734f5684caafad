// fusec saved model {"version": 1, "weights": "weights-d915b9482c2825c6.safetensors"}
func.func @main(%0: tensor<?x2x2x2xf32, #graph.dims<batch>> loc(unknown)) -> tensor<?x2xf32, #graph.dims<batch>> attributes {graph.inputs = #graph.literal<["image/1"]>, graph.outputs = #graph.literal<["logits:0"]>} {
  %1 = graph.parameter {key = "filter#027e465f9dcd883e"} : tensor<2x2x1x1xf32> loc(fused["Conv node 'conv'":0:0, "BatchNormalization node 'norm'":0:0])
  %2 = graph.parameter {key = "filter#2d20b40d211d6215"} : tensor<2xf32> loc(fused["Conv node 'conv'":0:0, "BatchNormalization node 'norm'":0:0])
  %3 = nn.conv %0, %1, %2 : tensor<?x2x2x2xf32, #graph.dims<batch>> loc(fused["Conv node 'conv'":0:0, "BatchNormalization node 'norm'":0:0])
  %4 = nn.relu %3 : tensor<?x2x2x2xf32, #graph.dims<batch>> loc("Relu node 'relu'":0:0)
  %5 = graph.reshape %4 : tensor<?x8xf32, #graph.dims<batch>> loc("Flatten node 'flatten'":0:0)
  %6 = graph.parameter {key = "dense"} : tensor<8x2xf32> loc("MatMul node 'dense'":0:0)
  %7 = graph.matmul %5, %6 : tensor<?x2xf32, #graph.dims<batch>> loc("MatMul node 'dense'":0:0)
  %8 = graph.copy %7 {order = [0, 1]} : tensor<?x2xf32, #graph.dims<batch>> loc("MatMul node 'dense'":0:0)
  func.return %8 : tensor<?x2xf32, #graph.dims<batch>> loc(unknown)
} loc("tiny.onnx":0:0)
