lrsched: 1
type: sequence
parts:
- {type: ramp, start: 0.3, end: 0.01, steps: 5, shape: linear}
- {type: ramp, start: 0.3, end: 0.01, steps: 5, shape: cosine}
- {type: ramp, start: 0.3, end: 0.01, steps: 5, shape: 1-sqrt}
- {type: ramp, start: 0.3, end: 0.01, steps: 5, shape: geometric}
- type: ramp
  start: 0.3
  end: 0.01
  steps: 5
  shape: {type: polynomial, power: 2.0}
- type: ramp
  start: 0.3
  end: 0.01
  steps: 5
  shape: {type: power, exponent: 3.0}
- type: ramp
  start: 0.3
  end: 0.01
  steps: 5
  shape: {type: exponential, ratio: 0.5}
- type: ramp
  start: 0.3
  end: 0.01
  steps: 5
  shape: {type: logarithmic, ratio: 9.0}
- type: ramp
  start: 0.3
  end: 0.01
  steps: 5
  shape: {type: tanh, lower: -7.0, upper: 3.0}
- type: ramp
  start: 0.3
  end: 0.01
  steps: 5
  shape:
    type: composed
    outer: {type: polynomial, power: 2.0}
    inner: cosine
- {type: constant, value: 0.02}
