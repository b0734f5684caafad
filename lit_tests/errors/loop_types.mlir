// RUN: fusec-opt %s --split-input-file --verify-diagnostics

// These are near misses: a total may be rounded as it is stored, or kept in a wider type.
loop.kernel @k(%f: memref<?xf32>, %half: memref<?xf16>, %wide: memref<?xf64>) do {
  %x = loop.load %f[0] : f32
  loop.reduce %x, %half[0] {kind = "add"}
  loop.reduce %x, %wide[0] {kind = "add", resume = true}
  %v = loop.load %f[lane] : vector<4xf32>
  loop.store %v, %f[lane]
}

// -----

loop.kernel @k(%f: memref<?xf32>, %i: memref<?xi64>) do {
  // expected-error @below {{loop.load: a value of memref<?xf32> must have elements of f32, but is i64}}
  %y = loop.load %f[0] : i64
}

// -----

loop.kernel @k(%f: memref<?xf32>, %i: memref<?xi64>) do {
  // expected-error @below {{must have elements of f32, but is vector<4xf64>}}
  %y = loop.load %f[lane] : vector<4xf64>
}

// -----

loop.kernel @k(%f: memref<?xf32>, %i: memref<?xi64>) do {
  // expected-error @below {{expected a signless scalar or a vector of them, got ui64}}
  %y = loop.load %i[0] : ui64
}

// -----

loop.kernel @k(%f: memref<?xf32>, %i: memref<?xi64>) do {
  // expected-error @below {{loop.load: needs one result type}}
  loop.load %f[0]
}

// -----

loop.kernel @k(%f: memref<?xf32>, %i: memref<?xi64>) do {
  %x = loop.load %f[0] : f32
  // expected-error @below {{loop.load: expected a buffer, got f32}}
  %y = loop.load %x[0] : f32
}

// -----

loop.kernel @k(%f: memref<?xf32>, %i: memref<?xi64>) do {
  %n = loop.load %i[0] : i64
  // expected-error @below {{loop.store: a value of memref<?xf32> must have elements of f32, but is i64}}
  loop.store %n, %f[0]
}

// -----

loop.kernel @k(%f: memref<?xf32>, %i: memref<?xi64>) do {
  %x = loop.load %f[0] : f32
  // expected-error @below {{loop.store: has no result}}
  %y = loop.store %x, %f[0] : f32
}

// -----

loop.kernel @k(%f: memref<?xf32>, %i: memref<?xi64>) do {
  %b = loop.holds {when = [1]} : i1
  // expected-error @below {{loop.flag: its buffer must hold i1}}
  loop.flag %b, %f[0]
}

// -----

loop.kernel @k(%f: memref<?xf32>, %i: memref<?xi64>) do {
  %x = loop.load %f[0] : f32
  // expected-error @below {{terms of f32 need buffers of [f32], got [i64]}}
  loop.reduce %x, %i[0] {kind = "add"}
}

// -----

loop.kernel @k(%f: memref<?xf32>, %i: memref<?xi64>) do {
  %x = loop.load %f[0] : f32
  // expected-error @below {{terms of f32 need buffers of [f64], got [f32]}}
  loop.reduce %x, %f[0] {kind = "add", resume = true}
}

// -----

loop.kernel @k(%f: memref<?xf32>, %i: memref<?xi64>) do {
  %x = loop.load %f[0] : f32
  // expected-error @below {{terms of f32 need buffers of [f32], got [f32, f32]}}
  loop.reduce %x, %f, %f[0] {kind = "max"}
}

// -----

loop.kernel @k(%f: memref<?xf32>, %i: memref<?xi64>) do {
  %x = loop.load %f[0] : f32
  // expected-error @below {{loop.reduce: 'or' is not for f32}}
  loop.reduce %x, %f[0] {kind = "or"}
}

// -----

loop.kernel @k(%f: memref<?xf32>, %i: memref<?xi64>) do {
  %v = loop.load %f[lane] : vector<4xf32>
  // expected-error @below {{a term must be a scalar}}
  loop.reduce %v, %f[0] {kind = "add"}
}

// -----

loop.kernel @k(%f: memref<?xf32>, %i: memref<?xi64>) do {
  %n = loop.load %i[0] : i64
  // expected-error @below {{loop.scan: a value of memref<?xf32> must have}}
  %y = loop.scan %n, %f[0] {kind = "add"} : f32
}

// -----

loop.kernel @k(%f: memref<?xf32>, %i: memref<?xi64>) do {
  // expected-error @below {{loop.local: expected a buffer, got f32}}
  %y = loop.local {size = 4} : f32
}

// -----

loop.kernel @k(%f: memref<?xf32>, %i: memref<?xi64>) do {
  // expected-error @below {{loop.position: the result must have elements of i64}}
  %y = loop.position [3] : i32
}

// -----

loop.kernel @k(%f: memref<?xf32>, %i: memref<?xi64>) do {
  // expected-error @below {{loop.holds: the result must have elements of i1}}
  %y = loop.holds {when = [1]} : i8
}

// -----

loop.kernel @k(%f: memref<?xf32>, %i: memref<?xi64>) do {
  %x = loop.load %f[0] : f32
  // expected-error @below {{loop.let: the operand must have elements of i64}}
  loop.let %x {var = at}
}

// -----

loop.kernel @k(%f: memref<?xf32>, %i: memref<?xi64>) do {
  %n = loop.load %i[0] : i64
  // expected-error @below {{loop.if: its operand must have elements of i1, but is i64}}
  loop.if %n do {}
}

// -----

loop.kernel @k(%f: memref<?xf32>, %i: memref<?xi64>) do {
  %x = loop.load %f[0] : f32
  %n = loop.load %i[0] : i64
  // expected-error @below {{the operands must have one type, not f32 and i64}}
  %y = loop.compare %x, %n {predicate = "oeq"} : i1
}

// -----

loop.kernel @k(%f: memref<?xf32>, %i: memref<?xi64>) do {
  %x = loop.load %f[0] : f32
  // expected-error @below {{the predicate 'slt' is not for f32}}
  %y = loop.compare %x, %x {predicate = "slt"} : i1
}

// -----

loop.kernel @k(%f: memref<?xf32>, %i: memref<?xi64>) do {
  %v = loop.load %f[lane] : vector<4xf32>
  // expected-error @below {{vector<4xf32> and i1 must have equally many lanes}}
  %y = loop.compare %v, %v {predicate = "olt"} : i1
}

// -----

loop.kernel @k(%f: memref<?xf32>, %i: memref<?xi64>) do {
  %x = loop.load %f[0] : f32
  // expected-error @below {{the condition must have elements of i1}}
  %y = loop.select %x, %x, %x : f32
}

// -----

loop.kernel @k(%f: memref<?xf32>, %i: memref<?xi64>) do {
  %x = loop.load %f[0] : f32
  %b = loop.holds {when = [1]} : i1
  // expected-error @below {{the choices and the result must have one type}}
  %y = loop.select %b, %x, %x : f64
}

// -----

loop.kernel @k(%f: memref<?xf32>, %i: memref<?xi64>) do {
  %n = loop.load %i[0] : i64
  // expected-error @below {{'sext' cannot convert i64 to i32}}
  %y = loop.convert %n {kind = "sext"} : i32
}

// -----

loop.kernel @k(%f: memref<?xf32>, %i: memref<?xi64>) do {
  %x = loop.load %f[0] : f32
  // expected-error @below {{'sitofp' cannot convert f32 to f64}}
  %y = loop.convert %x {kind = "sitofp"} : f64
}

// -----

loop.kernel @k(%f: memref<?xf32>, %i: memref<?xi64>) do {
  %n = loop.load %i[0] : i64
  // expected-error @below {{loop.remf: takes floats, not i64}}
  %y = loop.remf %n, %n : i64
}

// -----

loop.kernel @k(%f: memref<?xf32>, %i: memref<?xi64>) do {
  %n = loop.load %i[0] : i64
  // expected-error @below {{the first operand must have elements of i32}}
  %y = loop.dot %n, %n, %n {kind = "i16"} : i64
}

// -----

loop.kernel @k(%f: memref<?xf32>, %i: memref<?xi64>) do {
  %x = loop.load %f[0] : f32
  // expected-error @below {{the operand and the result must have one type}}
  %y = simt.shuffle %x[0] : f64
}

// -----

loop.kernel @k(%f: memref<?xf32>, %i: memref<?xi64>) do {
  %b = loop.holds {when = [1]} : i1
  // expected-error @below {{moves a scalar of 32 or 64 bits, not i1}}
  %y = simt.shuffle %b[0] : i1
}

// -----

loop.kernel @k(%f: memref<?xf32>, %i: memref<?xi64>) do {
  %x = loop.load %f[0] : f32
  // expected-error @below {{simt.pack: 2 of f32 make no vector<4xf32>}}
  %y = simt.pack %x, %x : vector<4xf32>
}

// -----

loop.kernel @k(%f: memref<?xf32>, %i: memref<?xi64>) do {
  // expected-error @below {{simt.immediate: a value of memref<?xf32> must have}}
  %y = simt.immediate %f : i64
}

// -----

loop.kernel @k(%f: memref<?xf32>, %i: memref<?xi64>) do {
  %function = loop.load %i[0] : i64
  %drawn = loop.invoke %function, %function : f32
  // expected-error @below {{loop.invoke: takes scalars of i64, and gives a scalar}}
  %y = loop.invoke %function, %drawn : f32
}
