//! A `[[model]]` that is another tool's predictions.

use anyhow::{Context, ensure};
use serde::Serialize;

use crate::settings::Keys;
use crate::study::check_name;

/// Masks that are scored and compared like a trained model's.
#[derive(Clone, Debug, Serialize)]
pub struct External {
    /// As in tables.
    pub name: String,
    /// The folder with a mask for each scored case.
    pub predictions: Option<String>,
    /// The same for the test set.
    pub test_predictions: Option<String>,
}

impl External {
    /// `None` for a model that is to be trained.
    pub(crate) fn resolve(keys: &Keys, has_test_set: bool) -> anyhow::Result<Option<Self>> {
        let mut rest = keys.clone();
        let (name, predictions, test_predictions) =
            (rest.name.take(), rest.predictions.take(), rest.test_predictions.take());
        if predictions.is_none() && test_predictions.is_none() {
            return Ok(None);
        }
        ensure!(
            rest == Keys::default(),
            "a model with predictions is not trained, and takes only a name besides"
        );
        ensure!(has_test_set || test_predictions.is_none(), "test_predictions needs [data] test");
        let name = name.context("a model with predictions needs a name")?;
        check_name(&name)?;
        Ok(Some(Self { name, predictions, test_predictions }))
    }
}
