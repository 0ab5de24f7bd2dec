//! Building a network: a place in its tree of names, where parameters and layers are declared.

use std::cell::RefCell;

use willis_kernels::Map;

use crate::Pass;
use crate::init::{self, Fan, Init, Scheme};
use crate::parameters::{Entry, Kind, Param};

/// A function of a map, and of the weights in a pass.
pub type Layer = Box<dyn Fn(&Pass, Map) -> Map + Send + Sync>;

/// A function of a map from below and a skip connection.
pub type Merge = Box<dyn Fn(&Pass, Map, Map) -> Map + Send + Sync>;

#[derive(Clone)]
pub struct Scope<'a> {
    entries: &'a RefCell<Vec<Entry>>,
    /// Dotted, as in PyTorch.
    pub path: String,
    /// The network's spatial axes: 2 or 3.
    pub axes: usize,
    scheme: Scheme,
}

impl<'a> Scope<'a> {
    pub fn root(entries: &'a RefCell<Vec<Entry>>, axes: usize) -> Self {
        Self { entries, path: String::new(), axes, scheme: init::pytorch_default }
    }

    pub fn at(&self, name: impl std::fmt::Display) -> Self {
        let path =
            if self.path.is_empty() { name.to_string() } else { format!("{}.{name}", self.path) };
        Self { path, ..self.clone() }
    }

    /// With another initialisation for the weights and biases below.
    pub fn with(&self, scheme: Scheme) -> Self {
        Self { scheme, ..self.clone() }
    }

    /// Makes a function the layer of this name, whose output tests can look at.
    pub fn layer(&self, forward: impl Fn(&Pass, Map) -> Map + Send + Sync + 'static) -> Layer {
        let name = self.path.clone();
        Box::new(move |pass, x| pass.show(&name, forward(pass, x)))
    }

    /// As [`Self::layer`], with a second input.
    pub fn merge(&self, forward: impl Fn(&Pass, Map, Map) -> Map + Send + Sync + 'static) -> Merge {
        let name = self.path.clone();
        Box::new(move |pass, x, skip| pass.show(&name, forward(pass, x, skip)))
    }

    /// One layer after another.
    pub fn chain(&self, layers: impl IntoIterator<Item = Layer>) -> Layer {
        let layers: Vec<_> = layers.into_iter().collect();
        self.layer(move |pass, x| layers.iter().fold(x, |x, layer| layer(pass, x)))
    }

    pub fn parameter(&self, name: &str, shape: &[usize], init: Init) -> Param {
        self.declare(name, shape, init, Kind::Learned)
    }

    pub fn statistic(&self, name: &str, len: usize, init: Init) -> Param {
        self.declare(name, &[len], init, Kind::Statistic)
    }

    /// A `weight` of this shape and, if `bias` gives its length, a `bias`; by this scope's scheme.
    pub fn weight_and_bias(&self, shape: &[usize], bias: Option<usize>) -> (Param, Option<Param>) {
        let taps: usize = shape[2..].iter().product();
        let [weight_init, bias_init] = (self.scheme)(Fan {
            inward: (shape[1] * taps) as f32,
            outward: (shape[0] * taps) as f32,
        });
        (
            self.parameter("weight", shape, weight_init),
            bias.map(|len| self.parameter("bias", &[len], bias_init)),
        )
    }

    fn declare(&self, name: &str, shape: &[usize], init: Init, kind: Kind) -> Param {
        let mut entries = self.entries.borrow_mut();
        entries.push(Entry {
            name: self.at(name).path,
            shape: shape.into(),
            kind,
            init,
            place: 0..0,
        });
        Param(entries.len() - 1)
    }
}
