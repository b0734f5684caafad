// RUN: fusec-opt %s -p decompose | filecheck %s --check-prefix=PARTS
// RUN: fusec-opt %s -p decompose,expand-sorts | filecheck %s --check-prefix=SCATTER
// RUN: fusec-opt %s -p lower-to-loops | fusec-opt | filecheck %s --check-prefix=LOOPS
// RUN: fusec-opt %s -p 'set-target{processor=zen5},fuse,lower-to-loops,cpu-sort' | fusec-opt | filecheck %s --check-prefix=WIDE
// RUN: fusec-opt %s -p 'set-target{processor=zen3},fuse,lower-to-loops,cpu-sort' | filecheck %s --check-prefix=NARROW

// The elements are packed where they lie, through the slice.
// PARTS-LABEL:   func.func @every_other
// PARTS:           graph.left_pack %{{.*}}, %half {count = 7}
// SCATTER-LABEL: func.func @every_other
// SCATTER-NOT:     graph.left_pack
// SCATTER:         graph.scatter_add
// LOOPS:         loop.left_pack
// WIDE:          loop.load %{{.*}}[2*lane + 2*source + 1]
// WIDE-NEXT:     loop.pack
// NARROW-NOT:    loop.pack
// NARROW:        loop.load %{{.*}}[2*first + 1]
// NARROW-NOT:    loop.pack
func.func @every_other(%x: tensor<6000xf32>, %mask: tensor<3000xi1>) -> tensor<7xf32> {
  %half = graph.slice %x {start = [1], size = [3000], step = [2]}
  %y = graph.compress %half, %mask {count = 7}
  func.return %y : tensor<7xf32>
}

// Longer rows are gathered at the packed positions.
// PARTS-LABEL:   func.func @rows
// PARTS:           %[[AT:.*]] = graph.left_pack %mask, %{{[0-9]+}} {count = 7}
// PARTS-NEXT:      graph.gather %x, %[[AT]]
func.func @rows(%x: tensor<3000x40xf32>, %mask: tensor<3000xi1>) -> tensor<7x40xf32> {
  %y = graph.compress %x, %mask {count = 7}
  func.return %y : tensor<7x40xf32>
}
