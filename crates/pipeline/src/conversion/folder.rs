//! Converts to a safetensors folder.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use latentq_checkpoint::dialect::modelopt;
use latentq_checkpoint::manifest::Manifest;
use latentq_checkpoint::{ConfigFile, DEFAULT_SHARD_BYTES, Grain, Matrix, ShardPlan, Spec, Tensor, Writer, dtype_of};
use latentq_codec::{Scalar, Stored};
use latentq_export::{compressed_tensors, stacks_plain_experts};
use latentq_model::{Inventory, Linear};
use serde_json::json;

use super::job::{self, Job};
use super::route::{Route, Router};
use super::source::Source;
use super::{ConversionOptions, Layout, Loss};
use crate::host::files::require_space;
use crate::{Events, PRODUCER};

/// The output's tensors, and the jobs that make them.
struct Schedule<'a> {
    router: &'a Router<'a>,
    to: Layout,
    specs: Vec<Spec>,
    jobs: Vec<Job<'a, Writer>>,
    /// The source's tensors that have a job.
    taken: HashSet<*const Tensor>,
    dropped: Vec<String>,
}

/// Writes a tensor of the compressed-tensors layout as `to` has it. It belongs to a module with scales of `grain`.
fn write_as(to: Layout, writer: &Writer, tensor: &Tensor, grain: Option<Grain>) -> Result<()> {
    match to {
        Layout::Modelopt => modelopt::tensor(tensor, grain)?.map_or(Ok(()), |tensor| writer.write(&tensor)),
        _ => writer.write(tensor),
    }
}

fn parent(matrix: &Matrix) -> Option<&str> {
    Some(matrix.module.rsplit_once('.')?.0)
}

impl<'a> Schedule<'a> {
    fn new(inventory: &'a Inventory, carried: &'a [Matrix], router: &'a Router, to: Layout) -> Self {
        let (specs, jobs, taken, dropped) = Default::default();
        let mut schedule = Self { router, to, specs, jobs, taken, dropped };
        for unit in &inventory.units {
            let plain_types: HashSet<_> = unit.matrices().map(|matrix| schedule.plain_type(matrix)).collect();
            let stacks = unit.stacks.as_ref().filter(|_| stacks_plain_experts(inventory) && plain_types.len() == 1);
            for (side, linear) in unit.linears().into_iter().enumerate() {
                match stacks.zip(schedule.plain_type(unit.first())) {
                    Some((names, scalar)) => schedule.stack(&names[side], linear, scalar),
                    None => (0..linear.count).for_each(|expert| schedule.group(linear.parts_of(expert..expert + 1))),
                }
            }
        }
        // Any two that may be fused get one global scale.
        let siblings = carried.chunk_by(|a, b| a.columns == b.columns && parent(a) == parent(b));
        siblings.for_each(|group| schedule.group(group));
        let mut rest: Vec<_> =
            inventory.checkpoint.tensors().filter(|tensor| !schedule.taken.contains(&Arc::as_ptr(tensor))).collect();
        // By name, so that the source's sharding does not matter.
        rest.sort_unstable_by_key(|tensor| tensor.name());
        rest.into_iter().for_each(|tensor| schedule.tensor(tensor));
        schedule
    }

    fn plain_type(&self, matrix: &Matrix) -> Option<Scalar> {
        match self.router.route(matrix).0 {
            Route::Decode(scalar) => Some(scalar),
            Route::Copy => matrix.scalar(),
            _ => None,
        }
    }

    fn plan(&mut self, spec: Spec, grain: Option<Grain>) {
        self.specs.extend(if self.to == Layout::Modelopt { modelopt::spec(&spec, grain) } else { Some(spec) });
    }

    fn take(&mut self, matrices: &[Matrix]) {
        self.taken.extend(matrices.iter().flat_map(Matrix::tensors).map(Arc::as_ptr));
        let scales = matrices.iter().filter_map(|matrix| self.router.dropped_input_scale(matrix));
        self.dropped.extend(scales.map(|scale| scale.name().to_owned()));
    }

    /// Matrices that are fused. Plain tensors are left to [`Schedule::tensor`], which keeps stacks whole.
    fn group(&mut self, group: &'a [Matrix]) {
        if group.iter().all(|matrix| matrix.scalar().is_some() && matrix.is_copyable()) {
            return;
        }
        let (router, to) = (self.router, self.to);
        let grain = move |matrix: &Matrix| router.route(matrix).1.map(|scheme| scheme.grain);
        for matrix in group {
            router.specs(matrix).into_iter().for_each(|spec| self.plan(spec, grain(matrix)));
        }
        self.take(group);
        let work =
            move |writer: &Writer| router.convert(group, |matrix, tensor| write_as(to, writer, tensor, grain(matrix)));
        self.jobs.push(Job::on_matrices(group, self.plain_type(&group[0]).is_some(), work));
    }

    /// One projection of all experts, as one plain tensor.
    fn stack(&mut self, name: &str, linear: &'a Linear, scalar: Scalar) {
        let spec = Spec {
            name: name.into(),
            dtype: dtype_of(scalar),
            shape: vec![linear.count, linear.outputs(), linear.inputs()],
        };
        self.plan(spec.clone(), None);
        self.take(linear.parts());
        self.jobs.push(Job::on_matrices(linear.parts(), true, move |writer: &Writer| {
            let (mut bytes, mut loss) = (vec![0; spec.bytes() as usize], Loss::default());
            for (matrix, out) in linear.parts().iter().zip(bytes.chunks_mut(linear.parts()[0].size() * scalar.size())) {
                loss.add(Loss::decode(&matrix.module, matrix.weights()?.stored(), matrix.columns, scalar, out)?);
            }
            writer.write(&Tensor::new(spec.clone(), bytes)).map(|()| loss)
        }));
    }

    fn tensor(&mut self, tensor: &'a Arc<Tensor>) {
        let to = self.to;
        if to == Layout::Bf16
            && [".q_scale", ".k_scale", ".v_scale"].iter().any(|ending| tensor.name().ends_with(ending))
        {
            return self.dropped.push(tensor.name().into());
        }
        let cast = tensor.scalar().map(|own| (own, self.router.plain(own))).filter(|(own, wanted)| own != wanted);
        let spec =
            Spec { dtype: cast.map_or(tensor.spec.dtype, |(_, wanted)| dtype_of(wanted)), ..tensor.spec.clone() };
        self.plan(spec.clone(), None);
        self.jobs.push(Job::on_tensor(tensor, move |writer: &Writer| match cast {
            None => write_as(to, writer, tensor, None).map(|()| Loss::default()),
            Some((own, wanted)) => {
                let mut bytes = vec![0; spec.bytes() as usize];
                let loss = Loss::decode(tensor.name(), Stored::Plain(own, &tensor.bytes), 1, wanted, &mut bytes)?;
                writer.write(&Tensor::new(spec.clone(), bytes)).map(|()| loss)
            }
        }));
    }
}

fn write_configs(inventory: &Inventory, router: &Router, layout: Layout, writer: &mut Writer) -> Result<()> {
    let (mut config, scheme_of) = (inventory.checkpoint.config.clone(), |matrix: &Matrix| router.route(matrix).1);
    let quantization = match layout {
        Layout::CompressedTensors => Some(compressed_tensors::config_of(inventory, |_, matrix| scheme_of(matrix))),
        Layout::Modelopt => {
            let [own_file, quantization] = latentq_export::modelopt::configs(inventory, scheme_of);
            writer.write_file(modelopt::CONFIG, format!("{own_file:#}\n").as_bytes())?;
            // vLLM looks for this dialect's at the top level only.
            config = config.without_quantization();
            Some(quantization)
        }
        _ => None,
    };
    if router.plain(router.model) != router.model {
        config = config.with_dtype("bfloat16");
    }
    writer.write_file(ConfigFile::NAME, config.with_quantization(quantization)?.as_bytes())
}

/// How many matrices go from each format to each other.
fn format_changes<'a>(matrices: impl Iterator<Item = &'a Matrix>, router: &Router) -> BTreeMap<[String; 2], usize> {
    let mut changes = BTreeMap::new();
    for matrix in matrices.filter(|matrix| matrix.scalar().is_none()) {
        let after = match router.route(matrix) {
            (Route::Decode(scalar), _) => format!("{scalar:?}").to_lowercase(),
            (Route::Recast | Route::Repack(_), Some(scheme)) => scheme.nearest_format().to_string(),
            _ => continue,
        };
        *changes.entry([matrix.format_name(), after]).or_default() += 1;
    }
    changes.retain(|[before, after], _| before != after);
    changes
}

/// Fills `folder`.
pub fn write(
    source: &Source,
    folder: &Path,
    options: &ConversionOptions,
    notes: &mut Vec<String>,
    events: Events,
) -> Result<Loss> {
    let (inventory, mut layout) = (source.inventory(), options.to);
    let (router, mut carried) = (Router::new(inventory, options)?, inventory.carried().collect::<Result<Vec<_>>>()?);
    carried.sort_unstable_by(|a, b| a.module.cmp(&b.module));
    let matrices = || inventory.units.iter().flat_map(|unit| unit.matrices()).chain(&carried);
    if layout != Layout::Bf16 && matrices().all(|matrix| router.route(matrix).1.is_none()) {
        notes.push(
            "nothing is quantized, so the output is a plain checkpoint; `latentq quantize` makes a smaller one".into(),
        );
        layout = Layout::Bf16;
    }
    let changes = format_changes(matrices(), &router);
    notes
        .extend(changes.iter().map(|([before, after], count)| format!("{count} matrices go from {before} to {after}")));
    let other_inputs = matrices().filter(|matrix| router.changes_inputs(matrix)).count();
    if other_inputs > 0 {
        notes.push(format!("engines will not round the inputs of {other_inputs} matrices as they did in the source"));
    }

    let Schedule { specs, jobs, dropped, .. } = Schedule::new(inventory, &carried, &router, options.to);
    let plan = ShardPlan::new(specs, options.shard_size.map_or(DEFAULT_SHARD_BYTES, |size| size.0));
    require_space(folder, plan.bytes())?;
    let mut writer = Writer::create(folder, plan)?;
    write_configs(inventory, &router, layout, &mut writer)?;
    notes.extend(writer.copy_side_files(&inventory.checkpoint)?);
    let loss = job::run(source, jobs, (&writer, Writer::sync), Loss::dropping(dropped), options, events)?;

    let earlier = source
        .manifest
        .clone()
        .unwrap_or_else(|| Manifest { source_fingerprint: inventory.checkpoint.fingerprint(), ..Manifest::default() });
    let mut manifest = Manifest {
        producer: PRODUCER.into(),
        options: if earlier.options.is_null() { json!({}) } else { earlier.options.clone() },
        plan: if changes.is_empty() && loss.is_none() { earlier.plan.clone() } else { Vec::new() },
        canary: if loss.is_none() { source.canary()? } else { Vec::new() },
        hashes: writer.finish()?,
        ..earlier
    };
    writer.sync()?;
    // What an earlier card says of the same weights still holds.
    let lost = if loss.is_none() { "losing nothing" } else { "with a loss that `latentq eval` can measure" };
    let body = manifest.plan.is_empty().then(|| format!("The weights were converted to {}, {lost}.\n", options.to));
    crate::card::write(folder, &mut manifest, body.as_deref())?;
    manifest.write(folder)?;
    Ok(loss)
}
