"""The sweep's pools, convolutions and products, and its cases for torch.compile and ONNX."""

import numpy as np
from networks import functional
from sweep import DOUBLES, IMAGES, ONE, SQUARE, case, shaped, sizes, softmax, tall, typed
from workload import WORKLOADS, Workload, normals

# Pools

case(
    "max_pool_3x3",
    ONE,
    IMAGES,
    inductor=True,
    nn=lambda nn, x: nn.max_pool(x, 3, 2, 1),
    torch=lambda _, x: functional().max_pool2d(x, 3, 2, 1),
)
case(
    "avg_pool_2x2",
    ONE,
    IMAGES,
    inductor=True,
    nn=lambda nn, x: nn.avg_pool(x, 2),
    torch=lambda _, x: functional().avg_pool2d(x, 2),
)
case(
    "global_pool_7x7",
    ONE,
    sizes((1, 96, 7, 7), (16, 1280, 7, 7), (160, 1280, 7, 7)),
    lambda xp, x: x.mean((2, 3)),
)

# Convolutions, on weights that are arguments


def convolution(name, image, weight, batch, transposed=False, **params):
    """Registers a convolution. Its small case is one image of a quarter the length."""
    channels, *space = image
    small = (1, channels, *(n // 4 for n in space))
    ours = "conv_transpose" if transposed else "conv"
    case(
        name,
        shaped(lambda *shape: [shape, weight]),
        sizes(small, (batch, *image), (10 * batch, *image)),
        nn=lambda nn, x, w: getattr(nn, ours)(x, w, **params),
        torch=lambda _, x, w: getattr(functional(), f"{ours}{len(space)}d")(x, w, **params),
    )


convolution("conv_3x3", (64, 28, 28), (64, 64, 3, 3), 2, padding=1)
convolution("conv_1x1", (96, 28, 28), (192, 96, 1, 1), 2)
convolution("conv_strided", (32, 56, 56), (64, 32, 3, 3), 2, stride=2, padding=1)
convolution("conv_of_rgb", (3, 128, 128), (32, 3, 7, 7), 1, stride=2, padding=3)
convolution("conv_to_rgb", (32, 96, 96), (3, 32, 3, 3), 1, padding=1)
convolution("conv_grouped", (128, 28, 28), (128, 4, 3, 3), 2, padding=1, groups=32)
convolution("depthwise_3x3", (96, 56, 56), (96, 1, 3, 3), 2, padding=1, groups=96)
convolution("depthwise_7x7", (96, 28, 28), (96, 1, 7, 7), 2, padding=3, groups=96)
convolution("blur_5x5", (1, 480, 640), (1, 1, 5, 5), 1, padding=2)
convolution("conv_1d", (64, 1000), (64, 64, 5), 2, padding=4, dilation=2)
convolution("filter_1d", (1, 100_000), (1, 1, 63), 1)
convolution("conv_transposed", (64, 28, 28), (64, 32, 4, 4), 2, True, stride=2, padding=1)

# Products


def product(name, shapes, each_size, function=lambda xp, a, b: a @ b):
    case(name, shaped(shapes), each_size, function)


def counts(usual):
    return sizes((max(usual // 100, 2),), (usual,), (10 * usual,))


MATRIX = sizes((64, 80), (1024, 1024), (2560, 4096))
ODD = sizes((31, 31), (301, 301), (653, 653))
for side, usual in ((4, 30_000), (32, 500)):
    product(f"batch_of_{side}x{side}", lambda n, s=side: [(n, s, s)] * 2, counts(usual))
product("batch_matrix_vector", lambda n: [(n, 24, 24), (n, 24, 1)], counts(2000))
product("matrix_vector", lambda n, m: [(n, m), (m,)], MATRIX)
product("vector_matrix", lambda n, m: [(n,), (n, m)], MATRIX)
for rows in (2, 8, 32):
    product(f"{rows}_rows", lambda n, m, r=rows: [(r, n), (n, m)], MATRIX)
for rows in (4, 16):
    shapes = lambda n, m, r=rows: [(r, m), (n, m)]  # noqa: E731
    product(f"{rows}_rows_by_transposed", shapes, MATRIX, lambda xp, a, b: a @ b.T)
product("4_columns", lambda n, m: [(n, m), (m, 4)], MATRIX)
product("rotate_points", lambda n, m: [(n, m), (m, m)], tall(3))
product("project_to_10", lambda n, m: [(n, m), (m, 10)], tall(100))
product("gram", lambda n, m: [(n, m)], tall(50), lambda xp, x: x.T @ x)
product("outer", lambda n, m: [(n,), (m,)], SQUARE, lambda xp, a, b: xp.outer(a, b))
product("matmul", lambda n, m: [(n, m)] * 2, ODD)
product("matmul_transposed", lambda n, m: [(n, m)] * 2, ODD, lambda xp, a, b: a.T @ b.T)
case("f64_matmul", DOUBLES, ODD, lambda xp, a, b: a @ b)
case(
    "f64_matrix_vector",
    typed(np.float64, shaped(lambda n, m: [(n, m), (m,)])),
    MATRIX,
    lambda xp, a, b: a @ b,
)
product(
    "einsum_bilinear",
    lambda n, m: [(n, m), (m, m), (n, m)],
    tall(64, 200_000),
    lambda xp, x, w, y: xp.einsum("bj,bj->b", xp.einsum("bi,ij->bj", x, w), y),
)

for name, each_size in {
    "attention": sizes((2, 32, 32), (4, 512, 512), (2, 2304, 2304)),
    "attention_of_one_query": sizes((4, 1, 32), (16, 1, 512), (16, 1, 5120)),
}.items():
    case(
        name,
        shaped(lambda heads, n, m: [(1, heads, length, 64) for length in (n, m, m)]),
        each_size,
        lambda xp, q, k, v: softmax(xp, q @ k.swapaxes(2, 3) / 8) @ v,
        torch=lambda _, q, k, v: functional().scaled_dot_product_attention(q, k, v),
    )

# Through torch.compile

for name, (inputs, each_size, function) in {
    "torch_bilinear": (
        ONE,
        IMAGES,
        lambda _, x: functional().interpolate(x, scale_factor=2, mode="bilinear"),
    ),
    "torch_pixel_shuffle": (ONE, IMAGES, lambda _, x: functional().pixel_shuffle(x, 2).relu()),
    "torch_instance_norm": (ONE, IMAGES, lambda _, x: functional().instance_norm(x).relu()),
    "torch_kl_divergence": (
        normals(2),
        tall(1000),
        lambda _, p, q: (p.softmax(1) * (p.log_softmax(1) - q.log_softmax(1))).sum(1),
    ),
}.items():
    case(name, inputs, each_size, inductor=True, through="torch", torch=function)

# ONNX graphs, with a batch of any size


def graph(name, shape, batch, nodes, **weights):
    def model(x):
        from onnx import numpy_helper, parser

        made = parser.parse_model(
            '<ir_version: 10, opset_import: ["": 20]> '
            f"g (float[N, {', '.join(map(str, shape))}] x) => (float[] y) {{ {nodes} }}"
        )
        normal = np.random.default_rng(1).standard_normal
        for key, value in weights.items():
            array = normal(value, np.float32) / 8 if isinstance(value, tuple) else value
            made.graph.initializer.append(numpy_helper.from_array(array, key))
        return made.SerializeToString()

    each_size = sizes(*((n, *shape) for n in (1, batch, 10 * batch)))
    WORKLOADS[name] = Workload(
        name, "sweep", each_size, ONE, None, {"onnx": model}, peers=["ort"], through="onnx"
    )


graph(
    "onnx_mlp",
    (30,),
    1000,
    "a = Gemm(x, w, b) h = Relu(a) c = MatMul(h, v) y = Softmax(c)",
    w=(30, 100),
    b=(100,),
    v=(100, 3),
)
graph(
    "onnx_lenet",
    (1, 28, 28),
    32,
    "a = Conv(x, w) b = Relu(a) c = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(b) "
    "d = Conv(c, v) e = Relu(d) f = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(e) "
    "g = Flatten(f) y = MatMul(g, u)",
    w=(6, 1, 5, 5),
    v=(16, 6, 5, 5),
    u=(256, 10),
)
graph(
    "onnx_separable",
    (32, 28, 28),
    4,
    "a = Conv(x, w) b = HardSwish(a) c = Conv<group = 128, pads = [2, 2, 2, 2]>(b, v) "
    "d = HardSwish(c) e = Conv(d, u) y = Add(e, x)",
    w=(128, 32, 1, 1),
    v=(128, 1, 5, 5),
    u=(32, 128, 1, 1),
)
graph(
    "onnx_resize",
    (3, 120, 160),
    4,
    'y = Resize<mode = "linear">(x, "", scales)',
    scales=np.float32([1, 1, 1.7, 1.7]),
)
graph(
    "onnx_lstm",
    (12, 32),
    32,
    "t = Transpose<perm = [1, 0, 2]>(x) y = LSTM<hidden_size = 64>(t, w, r)",
    w=(1, 256, 32),
    r=(1, 256, 64),
)
