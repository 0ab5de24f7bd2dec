//! The weights of one forward pass, and what it leaves behind.

use std::cell::{OnceCell, RefCell};
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::mpsc::{Receiver, Sender, channel};

use burn::tensor::Tensor;
use willis_kernels::{DeviceKey, Kernels, Map, Values, tap};

use crate::Parameters;
use crate::parameters::{Kind, Param};

/// Where a training pass stands in its run.
#[derive(Clone, Debug)]
pub struct Training {
    /// The same for all members of a gang, and new for each step.
    pub dropout: DeviceKey,
    /// The slot of the first sample. With batch norm, a multiple of `norm_group`.
    pub first_slot: usize,
    /// The consecutive slots that a batch norm takes its statistics over.
    pub norm_group: usize,
}

/// A part of a training pass's gradient, to be added at this offset of the buffer.
pub type Part = (usize, Values);

/// The gradient of a pass that hands it over part by part, while its backward pass runs.
pub struct Arrivals {
    /// Where in the buffer a part is due, in the order of the forward pass. A parameter that is used
    /// twice has two parts; a part that the loss does not depend on never comes.
    pub expected: Vec<Range<usize>>,
    parts: Receiver<Option<Part>>,
}

impl Arrivals {
    /// Ends with the backward pass.
    pub fn into_parts(self) -> impl Iterator<Item = Part> {
        self.parts.into_iter().map_while(|part| part).fuse()
    }
}

/// Ends the parts when it is dropped, as Burn may keep a tap that never had its turn.
struct Finish(Sender<Option<Part>>);

impl Drop for Finish {
    fn drop(&mut self) {
        let _ = self.0.send(None);
    }
}

/// Burn frees a graph's activations only in a backward pass through that graph. So a pass that is
/// given up takes one through a single value of this parameter.
#[derive(Default)]
struct Sweeper(OnceCell<Tensor<1>>);

impl Drop for Sweeper {
    fn drop(&mut self) {
        if let Some(parameter) = self.0.take() {
            parameter.narrow(0, 0, 1).backward();
        }
    }
}

struct Taps {
    sender: Sender<Option<Part>>,
    arrivals: RefCell<Arrivals>,
}

/// What a network computes with. A pass changes no state.
pub struct Pass {
    /// One flat tensor per parameter. A training pass has none for the running statistics.
    values: Vec<(Kind, Option<Tensor<1>>)>,
    places: Vec<Range<usize>>,
    tracked: bool,
    taps: Option<Taps>,
    after_layer: Option<Box<dyn Fn() + Send>>,
    pub(crate) kernels: Kernels,
    pub(crate) training: Option<Training>,
    /// What the batch norms found, by the parameter that it updates.
    observed: RefCell<BTreeMap<usize, Tensor<1>>>,
    watched: RefCell<BTreeMap<String, Option<Map>>>,
    /// Last, so that it is dropped after all that is part of the graph.
    sweeper: Sweeper,
}

impl Pass {
    /// With running statistics and without dropout. `values` is the whole buffer, on a device
    /// without autodiff.
    pub fn evaluation(parameters: &Parameters, values: &Tensor<1>, kernels: Kernels) -> Self {
        let entries = parameters.entries();
        let mut held = Vec::from_iter(entries.iter().map(|entry| &entry.place));
        held.retain(|place| place.end <= values.dims()[0]);
        held.sort_by_key(|place| place.start);
        let parts =
            kernels.split(values.clone(), &Vec::from_iter(held.iter().map(|place| place.len())));
        let mut parts = BTreeMap::from_iter(held.iter().map(|place| place.start).zip(parts));
        Self {
            values: entries
                .iter()
                .map(|entry| (entry.kind, parts.remove(&entry.place.start)))
                .collect(),
            places: parameters.entries().iter().map(|entry| entry.place.clone()).collect(),
            tracked: false,
            taps: None,
            after_layer: None,
            kernels,
            training: None,
            observed: RefCell::default(),
            watched: RefCell::default(),
            sweeper: Sweeper::default(),
        }
    }

    /// With the batch's statistics and with dropout. The buffer's learned part is enough.
    pub fn training(
        parameters: &Parameters,
        learned: &Tensor<1>,
        kernels: Kernels,
        training: Training,
    ) -> Self {
        Self { training: Some(training), ..Self::evaluation(parameters, learned, kernels) }
            .tracked()
    }

    /// Records what [`Self::gradient`] needs. The inputs must then have autodiff too.
    #[must_use]
    pub fn tracked(mut self) -> Self {
        for (_, value) in self.values.iter_mut().filter(|(kind, _)| *kind == Kind::Learned) {
            *value = value.take().map(|value| value.autodiff().require_grad());
        }
        Self { tracked: true, ..self }
    }

    /// For [`Self::backward_in_parts`], which only the CPU has.
    #[must_use]
    pub fn tapped(self) -> Self {
        let (sender, parts) = channel();
        let arrivals = Arrivals { expected: Vec::new(), parts }.into();
        Self { taps: Some(Taps { sender, arrivals }), ..self }
    }

    /// Calls `check` after every layer.
    #[must_use]
    pub fn checked(self, check: impl Fn() + Send + 'static) -> Self {
        Self { after_layer: Some(Box::new(check)), ..self }
    }

    /// What [`Self::gradient`] would return, and the backward pass that makes it arrive.
    pub fn backward_in_parts(mut self, loss: Tensor<1>) -> (Arrivals, impl FnOnce() + Send) {
        self.sweeper.0.take();
        let Taps { sender, arrivals } = self.taps.expect("the pass is tapped");
        let mut arrivals = arrivals.into_inner();
        for (statistic, sum) in self.observed.into_inner() {
            let place = &self.places[statistic];
            arrivals.expected.push(place.clone());
            sender.send(Some((place.start, Values::read(sum)))).ok();
        }
        let finish = Finish(sender);
        (arrivals, move || drop((loss.backward(), finish)))
    }

    /// The gradient of a loss that was computed in this pass. After a training pass, the batch
    /// norms' statistics follow it, summed over this member's samples. So the result is laid out
    /// like the whole buffer, and adds up over a gang.
    pub fn gradient(mut self, loss: Tensor<1>) -> Tensor<1> {
        self.sweeper.0.take();
        let mut gradients = loss.backward();
        let learned = self
            .values
            .into_iter()
            .filter(|(kind, _)| *kind == Kind::Learned)
            .flat_map(|(_, value)| value);
        // A head without weight in the loss gets no gradient.
        let take = |value: Tensor<1>| {
            value
                .grad_remove(&mut gradients)
                .unwrap_or_else(|| value.without_autodiff().zeros_like())
        };
        self.kernels
            .join(learned.map(take).chain(self.observed.into_inner().into_values()).collect())
    }

    /// Keeps the output of the layer of this name, for comparing with another implementation.
    pub fn watch(&self, layer: &str) {
        self.watched.borrow_mut().insert(layer.into(), None);
    }

    /// The output of a layer that was watched.
    pub fn watched(&self, layer: &str) -> Option<Map> {
        self.watched.borrow().get(layer)?.clone()
    }

    pub(crate) fn show(&self, layer: &str, output: Map) -> Map {
        self.after_layer.iter().for_each(|check| check());
        if let Some(kept) = self.watched.borrow_mut().get_mut(layer) {
            *kept = Some(output.clone().without_autodiff());
        }
        output
    }

    /// How many of a network's heads are wanted.
    pub(crate) fn heads(&self) -> usize {
        if self.tracked { usize::MAX } else { 1 }
    }

    /// A parameter, for use on `input`.
    pub(crate) fn get<const D: usize>(&self, param: Param, input: &Tensor<D>) -> Tensor<1> {
        let values = self.values[param.0].1.clone().expect("the buffer holds this parameter");
        if self.tracked && self.values[param.0].0 == Kind::Learned {
            self.sweeper.0.get_or_init(|| values.clone());
        }
        let Some(Taps { sender, arrivals }) = &self.taps else { return values };
        let (sender, place) = (sender.clone(), self.places[param.0].clone());
        arrivals.borrow_mut().expected.push(place.clone());
        // Nobody receives once the gang has fallen apart.
        tap(values, input.clone().into_dispatch(), move |gradient| {
            drop(sender.send(Some((place.start, gradient))))
        })
    }

    pub(crate) fn observe(&self, statistic: Param, sum: Tensor<1>) {
        self.observed.borrow_mut().insert(statistic.0, sum);
    }
}
