//! Draws measurements as SVG, a chart for each kind of workload.

use plotters::coord::Shift;
use plotters::prelude::*;
use tagweave::{Error, Result};

use super::{Kind, Measurement};

const CHART: (u32, u32) = (480, 320);
const INK: RGBColor = RGBColor(0, 90, 160);

type Drawn = Result<(), DrawingAreaErrorKind<std::io::Error>>;

pub(super) fn draw(provider: &str, results: &[Measurement]) -> Result<String> {
    let curve = |kind| {
        let of_kind = results.iter().filter(|result| result.workload.kind == kind);
        let mut points: Vec<_> = of_kind.map(|one| (one.workload.argument, one.value)).collect();
        points.sort_by_key(|&(argument, _)| argument);
        (!points.is_empty()).then_some((kind, points))
    };
    let curves: Vec<_> = Kind::ALL.into_iter().filter_map(curve).collect();
    let (rows, columns) = (curves.len().div_ceil(2), curves.len().min(2));
    let mut svg = String::new();
    let size = (CHART.0 * columns as u32, CHART.1 * rows as u32);
    let page = SVGBackend::with_string(&mut svg, size).into_drawing_area();
    let drawn = page.fill(&WHITE).and_then(|()| {
        for (area, (kind, points)) in page.split_evenly((rows, columns)).iter().zip(&curves) {
            chart(area, provider, *kind, points)?;
        }
        page.present()
    });
    drop(page);
    drawn.map(|()| svg).map_err(|cause| Error::system("draw the results", cause))
}

/// Both axes are logarithmic. `points` is sorted and not empty.
fn chart(
    area: &DrawingArea<SVGBackend<'_>, Shift>,
    provider: &str,
    kind: Kind,
    points: &[(usize, f64)],
) -> Drawn {
    let points: Vec<_> = points.iter().map(|&(x, y)| ((x as f64).log2(), y)).collect();
    let (left, right) = (points[0].0.floor() - 1.0, points[points.len() - 1].0.ceil() + 1.0);
    let values = || points.iter().map(|&(_, value)| value);
    let (bottom, top) = (values().fold(f64::MAX, f64::min), values().fold(0.0, f64::max));
    let mut chart = ChartBuilder::on(area)
        .caption(format!("{} over {provider}", kind.name()), ("sans-serif", 20))
        .margin(14)
        .x_label_area_size(40)
        .y_label_area_size(60)
        .build_cartesian_2d(left..right, (bottom / 4.0..top * 4.0).log_scale())?;
    let power_of_two = |exponent: &f64| match *exponent {
        whole @ 0.0.. if whole.fract() == 0.0 => kind.label(1 << whole as u32),
        _ => String::new(),
    };
    chart
        .configure_mesh()
        .max_light_lines(0)
        .x_labels(7)
        .x_label_formatter(&power_of_two)
        .x_desc(kind.meaning())
        .y_desc(kind.unit())
        .draw()?;
    chart.draw_series(LineSeries::new(points, INK.filled().stroke_width(2)).point_size(3))?;
    Ok(())
}
