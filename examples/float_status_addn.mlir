// The overflow check of mixed-precision training: how many of 32 gradients hold a NaN or infinity.
// RUN: fusec-opt %s --pass-pipeline=fuse-float-status-addn | filecheck %s
// RUN: fusec-opt %s --pass-pipeline=fuse,lower-to-cpu | filecheck %s --check-prefix=LOWERED
// RUN: fusec-opt %s --pass-pipeline=fuse,lower-to-cuda -t ptx | grep .entry
// RUN: fusec run %s --check

func.func @main(
    %g0: tensor<?xf32, #graph.dims<N0>>,
    %g1: tensor<?xf32, #graph.dims<N1>>,
    %g2: tensor<?xf32, #graph.dims<N2>>,
    %g3: tensor<?xf32, #graph.dims<N3>>,
    %g4: tensor<?xf32, #graph.dims<N4>>,
    %g5: tensor<?xf32, #graph.dims<N5>>,
    %g6: tensor<?xf32, #graph.dims<N6>>,
    %g7: tensor<?xf32, #graph.dims<N7>>,
    %g8: tensor<?xf32, #graph.dims<N8>>,
    %g9: tensor<?xf32, #graph.dims<N9>>,
    %g10: tensor<?xf32, #graph.dims<N10>>,
    %g11: tensor<?xf32, #graph.dims<N11>>,
    %g12: tensor<?xf32, #graph.dims<N12>>,
    %g13: tensor<?xf32, #graph.dims<N13>>,
    %g14: tensor<?xf32, #graph.dims<N14>>,
    %g15: tensor<?xf32, #graph.dims<N15>>,
    %g16: tensor<?xf32, #graph.dims<N16>>,
    %g17: tensor<?xf32, #graph.dims<N17>>,
    %g18: tensor<?xf32, #graph.dims<N18>>,
    %g19: tensor<?xf32, #graph.dims<N19>>,
    %g20: tensor<?xf32, #graph.dims<N20>>,
    %g21: tensor<?xf32, #graph.dims<N21>>,
    %g22: tensor<?xf32, #graph.dims<N22>>,
    %g23: tensor<?xf32, #graph.dims<N23>>,
    %g24: tensor<?xf32, #graph.dims<N24>>,
    %g25: tensor<?xf32, #graph.dims<N25>>,
    %g26: tensor<?xf32, #graph.dims<N26>>,
    %g27: tensor<?xf32, #graph.dims<N27>>,
    %g28: tensor<?xf32, #graph.dims<N28>>,
    %g29: tensor<?xf32, #graph.dims<N29>>,
    %g30: tensor<?xf32, #graph.dims<N30>>,
    %g31: tensor<?xf32, #graph.dims<N31>>
) -> tensor<1xf32> {
  %s0 = nn.float_status %g0
  %s1 = nn.float_status %g1
  %s2 = nn.float_status %g2
  %s3 = nn.float_status %g3
  %s4 = nn.float_status %g4
  %s5 = nn.float_status %g5
  %s6 = nn.float_status %g6
  %s7 = nn.float_status %g7
  %s8 = nn.float_status %g8
  %s9 = nn.float_status %g9
  %s10 = nn.float_status %g10
  %s11 = nn.float_status %g11
  %s12 = nn.float_status %g12
  %s13 = nn.float_status %g13
  %s14 = nn.float_status %g14
  %s15 = nn.float_status %g15
  %s16 = nn.float_status %g16
  %s17 = nn.float_status %g17
  %s18 = nn.float_status %g18
  %s19 = nn.float_status %g19
  %s20 = nn.float_status %g20
  %s21 = nn.float_status %g21
  %s22 = nn.float_status %g22
  %s23 = nn.float_status %g23
  %s24 = nn.float_status %g24
  %s25 = nn.float_status %g25
  %s26 = nn.float_status %g26
  %s27 = nn.float_status %g27
  %s28 = nn.float_status %g28
  %s29 = nn.float_status %g29
  %s30 = nn.float_status %g30
  %s31 = nn.float_status %g31
  %count = graph.add_n %s0, %s1, %s2, %s3, %s4, %s5, %s6, %s7,
                       %s8, %s9, %s10, %s11, %s12, %s13, %s14, %s15,
                       %s16, %s17, %s18, %s19, %s20, %s21, %s22, %s23,
                       %s24, %s25, %s26, %s27, %s28, %s29, %s30, %s31
  func.return %count : tensor<1xf32>
}

// CHECK-NOT:  nn.float_status
// CHECK:      %count = fused.float_status_count %g0, %g1, {{.*}}, %g31 : tensor<1xf32>
// CHECK-NEXT: func.return %count

// One kernel body serves all the tensors, in one launch.
// LOWERED:          host.launch
// LOWERED-COUNT-32: host.call {{.*}}kernel = "kernel0"
// LOWERED-NEXT:     }
