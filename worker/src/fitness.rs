//! A GPU's proof that it computes what the CPU does, before it trains anything.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};

use anyhow::ensure;
use willis_engine::{Compute, Difference};
use willis_study::{Architecture, DeviceKind, Precision};

/// By precision and architecture, and without one for the operations. Each is tried once in a process.
#[derive(Default)]
pub struct Fitness(Mutex<HashMap<Trial, Vec<Difference>>>);

type Trial = (&'static str, Option<String>);

impl Fitness {
    /// Names whatever differs.
    pub fn require(
        &self,
        compute: &Compute,
        architecture: Architecture,
        precision: Precision,
    ) -> anyhow::Result<()> {
        if compute.kind() == DeviceKind::Cpu {
            return Ok(());
        }
        // A trial that panics leaves no entry, and is made again.
        let mut tried = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        // Validation and prediction are in 32 bits, whatever training is in.
        for own in [Precision::F32, precision] {
            refuse_any(
                tried.entry((own.name(), None)).or_insert_with(|| compute.check_operations(own)),
            )?;
        }
        let key = (precision.name(), Some(architecture.to_string()));
        if !tried.contains_key(&key) {
            tracing::info!("comparing a step of {architecture} with the CPU's");
            tried.insert(key.clone(), vec![compute.check_step(architecture, precision)?]);
        }
        refuse_any(&tried[&key])
    }
}

fn refuse_any(differences: &[Difference]) -> anyhow::Result<()> {
    let wrong: Vec<_> = differences
        .iter()
        .filter(|own| !own.is_tolerable())
        .map(|own| format!("{} by {:.1e}", own.name, own.error))
        .collect();
    ensure!(
        wrong.is_empty(),
        "its GPU differs from the CPU in {}; run `willis doctor` there",
        wrong.join(", ")
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_off_or_not_a_number_is_named() {
        let all = [("a", 0.1), ("b", 2.0), ("c", f32::NAN)].map(|(name, error)| Difference {
            name: name.into(),
            error,
            tolerance: 1.0,
        });
        assert!(refuse_any(&all[..1]).is_ok());
        assert!(refuse_any(&all).unwrap_err().to_string().contains("in b by 2.0e0, c by NaN;"));
    }
}
