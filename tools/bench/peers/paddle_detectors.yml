# PaddleDetection's configurations of the detectors in paddle_catalog.py. Its package includes none.
shared:
  - &r18 {depth: 18, return_idx: [1, 2, 3]}
  - &nms {name: MultiClassNMS, nms_top_k: 1000, keep_top_k: 20, score_threshold: 0.05, nms_threshold: 0.6}
  - &pyramid {out_channel: 32, spatial_scales: [0.125, 0.0625, 0.03125], extra_stage: 2, has_extra_convs: true, use_c5: false}
  - &transformer {num_queries: 20, num_encoder_layers: 1, num_decoder_layers: 2, dim_feedforward: 64}
  - &anchors {anchor_sizes: [[32], [64], [128], [256], [512]], strides: [4, 8, 16, 32, 64]}
  - &pooler {resolution: 7, aligned: true}

ppyoloe: &ppyoloe
  architecture: YOLOv3
  YOLOv3: {backbone: CSPResNet, neck: CustomCSPPAN, yolo_head: PPYOLOEHead, post_process: null}
  depth_mult: 0.33
  width_mult: 0.25
  CSPResNet: {use_large_stem: true, use_alpha: true}
  CustomCSPPAN: {out_channels: [768, 384, 192], act: swish, spp: true}
  PPYOLOEHead: {nms: *nms}
ppyoloe_s:
  <<: *ppyoloe
  num_classes: 80
  width_mult: 0.5
  eval_size: [640, 640]
  PPYOLOEHead: {nms: {<<: *nms, keep_top_k: 300, score_threshold: 0.9}}

ppyolo: &ppyolo
  architecture: YOLOv3
  YOLOv3: {backbone: ResNet, neck: PPYOLOFPN, yolo_head: YOLOv3Head, post_process: BBoxPostProcess}
  ResNet: {<<: *r18, variant: d, dcn_v2_stages: [3]}
  PPYOLOFPN: {coord_conv: true, spp: true, conv_block_num: 0}
  YOLOv3Head: {iou_aware: true}
  BBoxPostProcess:
    decode: {name: YOLOBox, scale_x_y: 1.05}
    nms: {name: MatrixNMS, keep_top_k: 20, nms_top_k: 100, background_label: -1}
ppyolo_r18:
  <<: *ppyolo
  num_classes: 80
  ResNet: {depth: 18, variant: d, return_idx: [2, 3]}
  PPYOLOFPN: {conv_block_num: 0}
  YOLOv3Head:
    anchors: [[10, 14], [23, 27], [37, 58], [81, 82], [135, 169], [344, 319]]
    anchor_masks: [[3, 4, 5], [0, 1, 2]]
  BBoxPostProcess: {decode: {name: YOLOBox}, nms: {<<: *nms, keep_top_k: 100, score_threshold: 0.6}}

fcos:
  architecture: FCOS
  ResNet: *r18
  FPN: *pyramid
  FCOSHead: {fcos_feat: {name: FCOSFeat, feat_in: 32, feat_out: 256, num_convs: 1, norm_type: gn}, nms: *nms}

retinanet:
  architecture: RetinaNet
  RetinaNet: {backbone: ResNet, neck: FPN, head: RetinaHead}
  ResNet: *r18
  FPN: *pyramid
  RetinaHead:
    bbox_assigner: {name: MaxIoUAssigner, positive_overlap: 0.5, negative_overlap: 0.4}
    conv_feat: {name: RetinaFeat, feat_in: 32, feat_out: 32, num_convs: 1, norm_type: null}
    nms: *nms

ttfnet:
  architecture: TTFNet
  TTFNet: {backbone: ResNet}
  ResNet: {depth: 18}
  TTFFPN: {planes: [64, 32, 32], shortcut_num: [1, 1, 1]}
  BBoxPostProcess: {decode: {name: TTFBox, max_per_img: 20}}

centernet:
  architecture: CenterNet
  CenterNet: {backbone: DLA}
  CenterNetDLAFPN: {dcn_v2: false}
  CenterNetHead: {head_planes: 32, regress_ltrb: false}
  CenterNetPostProcess: {max_per_img: 20, regress_ltrb: false}

blazeface:
  architecture: BlazeFace
  num_classes: 1
  BlazeFace: {backbone: BlazeNet, neck: BlazeNeck, blaze_head: FaceHead, post_process: BBoxPostProcess}
  BlazeNet: {act: relu}
  BlazeNeck: {neck_type: None, in_channel: [96, 96]}
  FaceHead: {anchor_generator: AnchorGeneratorSSD}
  AnchorGeneratorSSD:
    steps: [8., 16.]
    aspect_ratios: [[1.], [1.]]
    min_sizes: [[16., 24.], [32., 48., 64., 80., 96., 128.]]
    max_sizes: [[], []]
    flip: false
  BBoxPostProcess: {decode: {name: SSDBox}, nms: *nms}

faster_rcnn: &rcnn
  architecture: FasterRCNN
  FasterRCNN: &stages
    {backbone: ResNet, neck: FPN, rpn_head: RPNHead, bbox_head: BBoxHead, bbox_post_process: BBoxPostProcess}
  ResNet: {depth: 18}
  FPN: {out_channel: 32}
  RPNHead: {anchor_generator: *anchors, test_proposal: {pre_nms_top_n: 100, post_nms_top_n: 30, nms_thresh: 0.7}}
  BBoxHead: {head: TwoFCHead, bbox_assigner: BBoxAssigner, roi_extractor: *pooler}
  TwoFCHead: {out_channel: 64}
  BBoxPostProcess: {decode: RCNNBox, nms: {<<: *nms, keep_top_k: 5}}
mask_rcnn:
  <<: *rcnn
  architecture: MaskRCNN
  MaskRCNN: {<<: *stages, mask_head: MaskHead, mask_post_process: MaskPostProcess}
  MaskHead: {head: MaskFeat, roi_extractor: {<<: *pooler, resolution: 14}}
  MaskFeat: {num_convs: 1, out_channel: 32}
cascade_rcnn:
  <<: *rcnn
  architecture: CascadeRCNN
  CascadeRCNN: {<<: *stages, bbox_head: CascadeHead}
  CascadeHead: {head: CascadeTwoFCHead, bbox_assigner: BBoxAssigner, roi_extractor: *pooler}
  CascadeTwoFCHead: {out_channel: 64}

gfl:
  architecture: GFL
  GFL: {backbone: ResNet, neck: FPN, head: GFLHead}
  ResNet: *r18
  FPN: *pyramid
  GFLHead: {conv_feat: {name: FCOSFeat, feat_in: 32, feat_out: 32, num_convs: 1, norm_type: gn}, feat_in_chan: 32, nms: *nms}

tood:
  architecture: TOOD
  TOOD: {backbone: ResNet, neck: FPN, head: TOODHead}
  ResNet: *r18
  FPN: *pyramid
  TOODHead: {feat_channels: 32, stacked_convs: 2, nms: *nms}

detr: &detr
  architecture: DETR
  hidden_dim: 64
  DETR: {backbone: ResNet, transformer: DETRTransformer, detr_head: DETRHead}
  ResNet: {depth: 18, return_idx: [3]}
  DETRTransformer: *transformer
  DETRBBoxPostProcess: {num_top_queries: 20}
deformable_detr:
  <<: *detr
  use_focal_loss: true
  DETR: {backbone: ResNet, transformer: DeformableTransformer, detr_head: DeformableDETRHead}
  ResNet: *r18
  DeformableTransformer: *transformer
dino:
  <<: *detr
  use_focal_loss: true
  DETR: {backbone: ResNet, transformer: DINOTransformer, detr_head: DINOHead}
  ResNet: *r18
  DINOTransformer: *transformer

tinypose:
  architecture: TopDownHRNet
  TopDownHRNet: {backbone: LiteHRNet, width: 40, num_joints: 17, flip: false}
  LiteHRNet: {network_type: wider_naive, freeze_at: -1, freeze_norm: false, return_idx: [0]}
