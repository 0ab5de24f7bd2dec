//! Recording launches once, to replay them all with one call.

use burn::tensor::Tensor as Burn;
use cubecl::prelude::*;

use super::buffer::Buffer;

/// An input of a graph: memory that stays where it is, and gets new values before each replay.
#[derive(Debug)]
pub struct Slot<const D: usize>(Buffer, [usize; D]);

impl<const D: usize> Slot<D> {
    /// Zeros, in the shape of a tensor of 32 bits.
    pub fn like(tensor: &Burn<D>) -> Self {
        let values = Buffer::read(tensor.clone());
        Self(values.zeros_f32(values.len()), tensor.dims())
    }

    /// For the recorded work to read.
    pub fn tensor(&self) -> Burn<D> {
        self.0.clone().into_tensor(self.1)
    }

    /// Takes effect after all earlier launches.
    pub fn fill(&self, values: Burn<D>) {
        assert_eq!(values.dims(), self.1);
        Buffer::read(values).copy_into(&self.0);
    }
}

/// Recorded launches, and the tensor that they end in. They repeat with the same addresses and the
/// same numbers from the host.
#[derive(Debug)]
pub struct Graph {
    launches: cubecl::client::Graph,
    output: Buffer,
}

/// Ends a capture that an error or a panic has left open.
struct Capture(Client);

impl Drop for Capture {
    fn drop(&mut self) {
        if self.0.is_capturing() {
            let _ = self.0.stop_capture();
        }
    }
}

impl Graph {
    /// Records `work` without doing it. Meanwhile nothing can be compiled, allocated, uploaded or
    /// read, on any thread; so `rehearse` first has to do at least the same, and free it all again.
    pub fn record(
        like: &Slot<1>,
        rehearse: impl FnOnce(),
        work: impl FnOnce() -> Burn<1>,
    ) -> Result<Self, String> {
        let capture = Capture(like.0.client().clone());
        let record = || {
            capture.0.graph_prepare()?;
            rehearse();
            cubecl::future::block_on(capture.0.sync())?;
            capture.0.start_capture()?;
            let output = Buffer::read(work());
            capture.0.stop_capture().map(|launches| Self { launches, output })
        };
        record().map_err(|error| error.to_string())
    }

    /// Does the work on what its slots hold now, and returns a copy of its result.
    pub fn replay(&self) -> Result<Burn<1>, String> {
        // SAFETY: the graph guards all pages that it touches against being moved or handed out again.
        // Its slots are filled and its output is copied in order with it, on the stream that it has.
        unsafe { self.launches.replay() }.map_err(|error| error.to_string())?;
        let result = self.output.fresh(self.output.len());
        self.output.copy_into(&result);
        Ok(result.into_tensor([self.output.len()]))
    }
}
